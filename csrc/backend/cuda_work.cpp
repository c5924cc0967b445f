#include "backend/cuda_work.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

namespace crossdock {

CudaWork::CudaWork(Call call, c10::cuda::CUDAStream stream, EventPtr ended, std::function<void()> check)
    : Work(-1, call.type),
      inputs_(std::move(call.inputs)),
      results_(std::move(call.results)),
      stream_(stream),
      ended_(std::move(ended)),
      check_(std::move(check)) {}

CudaWork::~CudaWork() {
  if (!awaited_) {
    hand_tensors_to(stream_);
  }
}

// The allocator ignores the stream that a tensor was made on, which is the usual one to wait, so
// there this delays no reuse.
void CudaWork::hand_tensors_to(c10::cuda::CUDAStream stream) {
  auto record = [&](const at::Tensor& tensor) {
    c10::cuda::CUDACachingAllocator::recordStream(tensor.storage().data_ptr(), stream);
  };
  for (const auto* tensors : {&inputs_, &results_}) {
    for (const at::Tensor& tensor : *tensors) {
      if (tensor.is_sparse()) {
        record(tensor._indices());
      }
      record(tensor.is_sparse() ? tensor._values() : tensor);
    }
  }
  inputs_.clear();
}

std::exception_ptr CudaWork::exception() const {
  try {
    check_();
  } catch (const Error&) {
    return std::current_exception();
  }
  return nullptr;
}

bool CudaWork::isCompleted() { return ended_->query(); }

void CudaWork::synchronize() {
  const auto current = c10::cuda::getCurrentCUDAStream(stream_.device_index());
  ended_->block(current);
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
      throw still_running(timeout);
    }
  }
  synchronize();
  check_();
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
