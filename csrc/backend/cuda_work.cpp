#include "backend/cuda_work.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

namespace crossdock {

CudaWork::CudaWork(Call call, c10::cuda::CUDAStream stream, std::weak_ptr<Engine> engine)
    : Work(-1, call.type),
      inputs_(std::move(call.inputs)),
      results_(std::move(call.results)),
      stream_(stream),
      engine_(std::move(engine)) {
  ended_.record(stream_);
}

CudaWork::~CudaWork() {
  if (!awaited_) {
    hand_tensors_to(stream_);
  }
}

// The allocator ignores the stream that a tensor was made on, which is the usual one to wait, so
// there this delays no reuse.
void CudaWork::hand_tensors_to(c10::cuda::CUDAStream stream) {
  for (const auto* tensors : {&inputs_, &results_}) {
    for (const at::Tensor& tensor : *tensors) {
      c10::cuda::CUDACachingAllocator::recordStream(tensor.storage().data_ptr(), stream);
    }
  }
  inputs_.clear();
}

void CudaWork::check() const {
  if (const auto engine = engine_.lock()) {
    engine->monitor().check();
  }
}

std::exception_ptr CudaWork::exception() const {
  try {
    check();
  } catch (const Error&) {
    return std::current_exception();
  }
  return nullptr;
}

bool CudaWork::isCompleted() { return ended_.query(); }

void CudaWork::synchronize() {
  const auto current = c10::cuda::getCurrentCUDAStream(stream_.device_index());
  ended_.block(current);
  {
    const std::scoped_lock lock(mutex_);
    awaited_ = true;
    hand_tensors_to(current);
  }
  forget_in_flight(*this);
}

bool CudaWork::wait(std::chrono::milliseconds timeout) {
  const auto deadline = Clock::now() + timeout;
  for (Backoff backoff; timeout > kNoTimeout && !isCompleted(); backoff.pause()) {
    if (Clock::now() > deadline) {
      throw Error(text("crossdock: the operation did not end within the ", timeout.count(),
                       " ms given to wait(); it is still running"));
    }
  }
  synchronize();
  check();
  return true;
}

c10::intrusive_ptr<c10::ivalue::Future> CudaWork::getFuture() {
  const std::scoped_lock lock(mutex_);
  if (!future_) {
    const c10::cuda::CUDAStreamGuard guard(stream_);
    future_ =
        c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{stream_.device()});
    future_->markCompleted(results_);
  }
  return future_;
}

}  // namespace crossdock
