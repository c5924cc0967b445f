#include <ATen/record_function.h>
#include <c10/cuda/CUDAGuard.h>

#include "backend/cuda_mail.h"
#include "backend/cuda_work.h"
#include "backend/fusion.h"
#include "backend/nccl.h"
#include "transport/cuda_calls.h"

namespace crossdock {
namespace {

constexpr c10::DeviceIndex kNoDevice = -1;

class CudaQueue : public Queue {
 public:
  using Queue::Queue;

  WorkPtr submit(Call call, Body body) override {
    return in_order(std::move(call), [&](Launch launch) { body(engine_for(launch)); });
  }

  WorkPtr submit_collective(Call call, std::vector<Request> requests) override {
    return in_order(std::move(call), [&](Launch launch) {
      if (!nccl_ || !std::ranges::all_of(requests, Nccl::takes, &Request::reduction)) {
        return perform_together(requests, engine_for(launch));
      }
      for (const Request& request : requests) {
        const Request::Staged staged(request, nccl_->ranks(), /*in_stages=*/true);
        journal().record({.on_gpu = true, .signature = staged.operation.signature});
        nccl_->run(staged.operation, staged.reduction(), launch.call->timeout);
        staged.deliver();
      }
    });
  }

  WorkPtr post(std::span<const Errand> errands, std::chrono::milliseconds timeout) override {
    const Call first = errands.front().call(timeout);
    RECORD_FUNCTION(errands.size() > 1 ? "crossdock:coalesced" : first.title, first.for_profiler());
    const c10::cuda::CUDAGuard device_guard(first.device);
    const c10::DeviceIndex device = bind_current_device();
    std::unique_lock lock(mail_mutex_);
    if (!mail_) {
      TORCH_CHECK(capture_of(c10::cuda::getCurrentCUDAStream()) == 0, gpu::kNeedsWarmUp);
      mail_ = std::make_shared<CudaMail>(meeting_of_pairs(timeout), settings_, device);
    }
    const auto mail = mail_;
    lock.unlock();
    return mail->post(errands, timeout);
  }

  // Like NCCL's barrier, this also covers the current stream.
  std::function<void()> marker() override {
    const std::scoped_lock lock(mutex_);
    if (device_ == kNoDevice) {
      return [] {};
    }
    const auto current = c10::cuda::getCurrentCUDAStream(device_);
    order_.follow(current, 0);
    auto event = std::make_shared<c10::cuda::CUDAEvent>();
    event->record(current);
    return [event] { event->synchronize(); };
  }

  void finish(std::chrono::milliseconds timeout) override {
    Queue::finish(timeout);
    if (const auto mail = this->mail()) {
      const c10::cuda::CUDAGuard device_guard(device_);
      mail->finish();
    }
  }

  Traffic traffic() override {
    marker()();
    const std::scoped_lock lock(mutex_);
    if (device_ == kNoDevice) {
      return {};
    }
    const c10::cuda::CUDAGuard device_guard(device_);
    const auto mail = this->mail();
    Traffic total = mail ? mail->traffic() : Traffic{};
    if (const auto gpu = std::static_pointer_cast<gpu::Engine>(engine())) {
      gpu->use_stream(*own_stream_);
      total.add(gpu->traffic());
    }
    return total;
  }

  void release(Messages messages, std::chrono::milliseconds /*timeout*/) override {
    const std::scoped_lock lock(mutex_, mail_mutex_);
    if (device_ == kNoDevice) {
      return drop_engine(messages);
    }
    const c10::cuda::CUDAGuard device_guard(device_);
    if (alarm()->is_raised()) {
      nccl_.reset();
    }
    // The whole device, because a graph's replay may be using the window from any stream.
    cudaDeviceSynchronize();
    if (messages != Messages::kKeep) {
      mail_.reset();
    }
    nccl_.reset();
    drop_engine(messages);
    own_stream_.reset();
    order_ = {};
    if (!mail_) {
      device_ = kNoDevice;
    }
  }

 private:
  struct Launch {
    c10::cuda::CUDAStream stream;
    const Call* call;
    bool captured;
  };

  // Runs `body` with the call's stream current, after the group's last call, since they share a window.
  template <class Run>
  WorkPtr in_order(Call call, const Run& body) {
    RECORD_FUNCTION(call.title, call.for_profiler());
    const std::scoped_lock lock(mutex_);
    const c10::cuda::CUDAGuard device_guard(call.device);
    const c10::DeviceIndex device = bind_current_device();
    const auto current = c10::cuda::getCurrentCUDAStream();
    const uint64_t capture = capture_of(current);
    if (!own_stream_) {
      refuse_capture(capture != 0);
      nccl_ = Nccl::start_if_chosen(next_meeting(call), settings_, current.device());
      own_stream_ = std::make_unique<c10::cuda::CUDAStream>(
          c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device));
    }

    const c10::cuda::CUDAStream stream = call.async ? *own_stream_ : current;
    if (call.async) {
      order_after(current, stream);
    }
    order_.follow(stream, capture);
    const c10::cuda::CUDAStreamGuard stream_guard(stream);
    try {
      body(Launch{stream, &call, capture != 0});
    } catch (...) {
      order_.lead(stream, capture);
      throw;
    }
    const EventPtr& ended = order_.lead(stream, capture);
    if (!call.async) {
      return nullptr;
    }
    return c10::make_intrusive<CudaWork>(std::move(call), stream, ended,
                                         [weak = std::weak_ptr(engine()), alarm = alarm()] {
                                           if (const auto engine = weak.lock()) {
                                             engine->monitor().check();
                                           }
                                           alarm->check();
                                         });
  }

  static void refuse_capture(bool capturing) {
    TORCH_CHECK(!capturing,
                "a group's first CUDA operation cannot be captured in a graph; call "
                "crossdock.reserve(group, device) first");
  }

  c10::DeviceIndex bind_current_device() {
    const c10::DeviceIndex device = c10::cuda::current_device();
    c10::DeviceIndex bound = kNoDevice;
    TORCH_CHECK_VALUE(device_.compare_exchange_strong(bound, device) || bound == device,
                      "this rank has used cuda:", int{bound},
                      " in the group, so it cannot use cuda:", int{device},
                      " until crossdock.release(group)");
    return device;
  }

  gpu::Engine& engine_for(const Launch& launch) {
    std::shared_ptr<Engine> current = engine();
    if (!current) {
      refuse_capture(launch.captured);
      current = make_engine(*launch.call, [&](const Meeting& meeting) {
        return std::make_shared<gpu::Engine>(meeting, settings_, device_, *own_stream_);
      });
    }
    auto& gpu = static_cast<gpu::Engine&>(*current);
    gpu.use_stream(launch.stream);
    gpu.set_timeout(launch.call->timeout);
    return gpu;
  }

  std::shared_ptr<CudaMail> mail() {
    const std::scoped_lock lock(mail_mutex_);
    return mail_;
  }

  std::atomic<c10::DeviceIndex> device_ = kNoDevice;
  std::mutex mutex_;
  std::unique_ptr<c10::cuda::CUDAStream> own_stream_;  // exists once the ranks have chosen about NCCL
  std::unique_ptr<Nccl> nccl_;
  CudaOrder order_;
  std::mutex mail_mutex_;
  std::shared_ptr<CudaMail> mail_;
};

}  // namespace

std::unique_ptr<Queue> make_cuda_queue(Meeting meeting, const Settings& settings) {
  return std::make_unique<CudaQueue>(std::move(meeting), settings);
}

}  // namespace crossdock
