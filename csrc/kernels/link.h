#pragma once

#include <condition_variable>

#include "algorithms/delivery.h"
#include "kernels/engine.h"
#include "transport/pairing.h"

namespace crossdock::gpu {

inline constexpr const char* kNeedsWarmUp =
    "a send or recv can be captured in a CUDA graph only after both ranks have finished an eager one with "
    "each other";

// A GPU's ways to and from one peer.
//
// A kernel must be launched when its call is made, yet nothing of the peer's can be mapped before the peer
// has called too. So the first messages take a footbridge: pinned memory of this rank's own, which the
// proxy connects over TCP with no CUDA call. Meanwhile a thread makes the real window. Nothing waits for
// that thread, whose CUDA calls may block, and the two ranks then agree from which message on to use it.
class Link : private Alarm::Listener {
 public:
  // On the GPU, and zeroed. Each array is indexed by whether the way sends.
  struct Counters {
    Progress footbridge;
    std::array<Progress, 2> over_footbridge;
    std::array<Progress, 2> through_window;
  };

  // Where a message goes.
  struct Passage {
    Way way;
    Progress* progress;
    Port* port;  // null within a host, and until the footbridge is connected
    int sms;
  };

  // `stream` is for the set-up.
  Link(const Pairing& pairing, int peer, Settings settings, Counters* counters, int device,
       cudaStream_t stream);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  // After its kernels have ended. Waits, up to the group's timeout, for a peer that has messages to fetch.
  ~Link() override;

  // For each message, in order.
  Passage next(bool sends, bool captured);

  // Throws if a kernel has failed.
  void check();
  // Waits for the proxy to have sent what it has.
  void drain();
  Traffic traffic();

 private:
  struct Footbridge;

  void tell_peers(const Error& /*error*/) override {}
  void end_waits() override;
  void connect();
  bool connect_footbridge();
  void make_window();
  // Of a kernel on the footbridge.
  [[nodiscard]] Error failure() const;
  [[nodiscard]] std::vector<Monitor*> monitors();

  const Pairing& pairing_;
  int peer_;
  Settings settings_;
  Counters* counters_;
  int device_;
  cudaStream_t stream_;
  Roster roster_;
  std::shared_ptr<Footbridge> footbridge_;
  std::shared_ptr<void> page_;
  std::atomic<bool> has_sent_ = false;
  std::atomic<uint64_t> closed_ns_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<Monitor> footbridge_monitor_;
  std::unique_ptr<Engine> engine_;
  std::array<uint64_t, 2> messages_{};
  std::array<uint64_t, 2> first_through_window_{UINT64_MAX, UINT64_MAX};
  bool settled_ = false;
  bool has_lingered_ = false;
  std::thread thread_;
};

}  // namespace crossdock::gpu
