#pragma once

#include <map>

#include "kernels/delivery_launch.h"
#include "kernels/link.h"

namespace crossdock::gpu {

// Carries a group's sends and recvs on one GPU, which must be current in every call but check.
class Courier {
 public:
  // A way may have two legs, on either side of the switch.
  static constexpr int kMostWaysInBatch = Delivery::kMostLegs / 2;

  struct Letter {
    bool sends;
    int peer;
    Envelope envelope;
    Span span;
  };

  // `stream` is for set-up.
  Courier(Meeting group, Settings settings, int device, cudaStream_t stream);

  // As one kernel, from one thread at a time. The caller orders launches that share a peer and a direction.
  void launch(std::span<const Letter> letters, std::chrono::nanoseconds timeout, cudaStream_t stream,
              const Allocate& allocate);

  std::vector<Link*> links();

 private:
  Link& link_to(int peer);

  Pairing pairing_;
  Settings settings_;
  int device_;
  cudaStream_t stream_;
  int teams_per_sm_;
  std::shared_ptr<Proxy> proxy_ = Proxy::shared();
  uint64_t launches_ = 0;
  std::shared_ptr<Link::Counters> counters_;
  std::mutex mutex_;
  std::map<int, Link> links_;
};

}  // namespace crossdock::gpu
