#pragma once

#include "transport/tcp_wire.h"
#include "transport/verbs_nic.h"

namespace crossdock {

// Shipments as RDMA writes, on an RC queue pair for each link. The cargo goes to the peer's window, and
// then the notice to a ring there, in a write with immediate. That write's completion is the only sign
// that the cargo has landed, so the window may have relaxed ordering.
//
// The TCP links stay, for last words and because a receiver never learns from verbs that a peer has died.
class VerbsWire : public TcpWire {
 public:
  VerbsWire(Switchboard switchboard, int ranks, std::shared_ptr<VerbsNic> nic, const Region& region);

  bool ready(int peer) override;
  void post(int peer, const Shipment& shipment) override;
  bool progress(Receiver& receiver, bool woken) override;
  bool settled(bool hurry) override;
  void prepare_to_sleep() override;

 private:
  static constexpr uint32_t kSendDepth = 128;
  static constexpr uint32_t kMostReceives = 64;

  struct Introduction {
    QueuePairAddress pair;
    uint64_t window;
    uint64_t ring;
    uint32_t window_key;
    uint32_t ring_key;
  };

  struct Sender {
    VerbsHandle<ibv_qp> pair;
    ibv_qp_cap capacity;
    Introduction peer{};
    // Counts of requests, which wrap.
    uint32_t posted = 0;
    uint32_t signalled = 0;
    uint32_t completed = 0;
    uint32_t notices = 0;
    uint64_t bytes = 0;
    std::array<uint64_t, kSendDepth> bytes_after{};  // by `posted`, for signalled requests
    uint64_t bytes_signalled = 0;
    uint64_t bytes_completed = 0;
  };

  // Twice as many notices as receives: one that is refused for want of a receive may yet be written.
  using Ring = std::array<Notice, size_t{2} * kMostReceives>;

  // On old kernels a forked child lacks registered pages, so what is registered has pages to itself.
  static constexpr size_t kPage = 4096;

  struct alignas(kPage) Listener {
    Ring ring{};
    VerbsHandle<ibv_mr> registration{nullptr, nullptr};
    VerbsHandle<ibv_qp> pair{nullptr, nullptr};
    uint32_t arrived = 0;
    uint32_t covered = 0;  // by the flush that is under way
    uint32_t delivered = 0;
  };

  // What a request was for.
  enum class Purpose : uint16_t { kSend, kReceive, kFlush };

  Rider introduce(int peer) override;
  Rider admit(int peer, const Rider& rider, Descriptor socket) override;
  void connected(int peer, const Rider& rider, Descriptor socket) override;

  void submit(int peer, std::span<ibv_send_wr> requests, bool signal);
  void post_receives(int peer, uint32_t count);
  void complete(const ibv_wc& completion, Receiver& receiver);
  void start_flush();
  void deliver_covered(Receiver& receiver);

  std::shared_ptr<VerbsNic> nic_;
  uint32_t receives_;
  VerbsHandle<ibv_mr> window_;
  VerbsHandle<ibv_comp_channel> channel_;
  VerbsHandle<ibv_cq> completions_;
  uint64_t window_address_;
  std::vector<std::unique_ptr<Sender>> senders_;
  std::vector<std::unique_ptr<Listener>> listeners_;
  std::vector<int> undelivered_;

  // A read of the window through the NIC, which pushes earlier writes into GPU memory.
  struct alignas(kPage) Flusher {
    std::byte landing{};
    VerbsHandle<ibv_mr> source{nullptr, nullptr};
    VerbsHandle<ibv_mr> registration{nullptr, nullptr};
    VerbsHandle<ibv_qp> pair{nullptr, nullptr};
    bool under_way = false;
  };
  std::unique_ptr<Flusher> flusher_;
};

}  // namespace crossdock
