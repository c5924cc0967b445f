#pragma once

#include "backend/cuda_order.h"
#include "backend/queue.h"
#include "kernels/courier.h"

namespace crossdock {

// A group's sends and recvs on one GPU, which must be current. Each peer and direction has a stream.
class CudaMail : public std::enable_shared_from_this<CudaMail> {
 public:
  CudaMail(const Meeting& meeting, const Settings& settings, c10::DeviceIndex device);

  WorkPtr post(std::span<const Errand> errands, std::chrono::milliseconds timeout);
  // Waits for the eager launches, and throws if any failed.
  void finish();
  Traffic traffic();

 private:
  // Not from PyTorch's pool, whose streams others share: a recv may wait on this one for long.
  class OwnStream {
   public:
    explicit OwnStream(c10::DeviceIndex device);
    OwnStream(const OwnStream&) = delete;
    OwnStream& operator=(const OwnStream&) = delete;
    ~OwnStream();

    const c10::cuda::CUDAStream stream;
  };

  struct Lane {
    explicit Lane(c10::DeviceIndex device) : own(device) {}

    OwnStream own;
    CudaOrder order;
  };

  void check();

  int rank_;
  std::shared_ptr<Alarm> alarm_;
  OwnStream set_up_;
  std::mutex mutex_;
  std::map<std::pair<int, bool>, Lane> lanes_;  // by peer, and whether it sends
  gpu::Courier courier_;
};

}  // namespace crossdock
