#include <ATen/record_function.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include "backend/cuda_work.h"
#include "kernels/engine.h"
#include "transport/cuda_calls.h"

namespace crossdock {
namespace {

// The end of the group's last call, which the next must follow, since they share a window.
struct Tail {
  uint64_t capture = 0;
  std::optional<c10::cuda::CUDAStream> stream;
  c10::cuda::CUDAEvent event;
};

class CudaQueue : public Queue {
 public:
  using Queue::Queue;

  WorkPtr submit(Call call, Body body) override {
    RECORD_FUNCTION(call.title, c10::ArrayRef<const c10::IValue>());
    const std::scoped_lock lock(mutex_);
    const c10::cuda::CUDAGuard device_guard(call.device);
    const auto current = c10::cuda::getCurrentCUDAStream();
    const uint64_t capture = capture_of(current);
    const auto gpu = engine_for(call, current.device_index(), capture != 0);

    const c10::cuda::CUDAStream stream = call.async ? *own_stream_ : current;
    if (call.async) {
      c10::cuda::CUDAEvent inputs_ready;
      inputs_ready.record(current);
      inputs_ready.block(stream);
    }
    // A graph's replay is ordered against other calls by whoever replays it.
    Tail& tail = capture == 0 ? eager_tail_ : captured_tail_;
    if (tail.stream && tail.stream != stream && tail.capture == capture) {
      tail.event.block(stream);
    }
    const c10::cuda::CUDAStreamGuard stream_guard(stream);
    const auto mark_tail = c10::make_scope_exit([&] {
      tail.capture = capture;
      tail.stream = stream;
      tail.event.record(stream);
    });
    gpu->use_stream(stream);
    gpu->set_timeout(call.timeout);
    body(*gpu);
    if (!call.async) {
      return nullptr;
    }
    return c10::make_intrusive<CudaWork>(std::move(call), stream, gpu);
  }

  // Like NCCL's barrier, this also covers the current stream.
  std::function<void()> marker() override {
    const std::scoped_lock lock(mutex_);
    if (!own_stream_) {
      return [] {};
    }
    const auto current = c10::cuda::getCurrentCUDAStream(own_stream_->device_index());
    eager_tail_.event.block(current);
    auto event = std::make_shared<c10::cuda::CUDAEvent>();
    event->record(current);
    return [event] { event->synchronize(); };
  }

  uint64_t peer_bytes_sent() override {
    marker()();
    const std::scoped_lock lock(mutex_);
    const auto gpu = std::static_pointer_cast<gpu::Engine>(engine());
    if (!gpu) {
      return 0;
    }
    const c10::cuda::CUDAGuard device_guard(own_stream_->device());
    gpu->use_stream(*own_stream_);
    return gpu->peer_bytes_sent();
  }

  void release() override {
    const std::scoped_lock lock(mutex_);
    if (!own_stream_) {
      return;
    }
    const c10::cuda::CUDAGuard device_guard(own_stream_->device());
    // The whole device, because a graph's replay may be using the window from any stream.
    cudaDeviceSynchronize();
    drop_engine();
    own_stream_.reset();
    eager_tail_ = {};
    captured_tail_ = {};
  }

 private:
  std::shared_ptr<gpu::Engine> engine_for(const Call& call, c10::DeviceIndex device, bool capturing) {
    if (auto existing = engine()) {
      TORCH_CHECK_VALUE(device == own_stream_->device_index(), "this rank has used ", own_stream_->device(),
                        " in the group, so it cannot use cuda:", int{device},
                        " until crossdock.release(group)");
      return std::static_pointer_cast<gpu::Engine>(std::move(existing));
    }
    TORCH_CHECK(!capturing,
                "a group's first CUDA operation cannot be captured in a graph; call "
                "crossdock.reserve(group, device) first");
    const auto stream = c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device);
    auto made = make_engine(call.timeout, [&](const Meeting& meeting) {
      return std::make_shared<gpu::Engine>(meeting, settings_, device, stream);
    });
    own_stream_ = std::make_unique<c10::cuda::CUDAStream>(stream);
    return std::static_pointer_cast<gpu::Engine>(std::move(made));
  }

  std::mutex mutex_;
  std::unique_ptr<c10::cuda::CUDAStream> own_stream_;  // exists while the engine does
  Tail eager_tail_;
  Tail captured_tail_;
};

}  // namespace

std::unique_ptr<Queue> make_cuda_queue(Meeting meeting, const Settings& settings) {
  return std::make_unique<CudaQueue>(std::move(meeting), settings);
}

}  // namespace crossdock
