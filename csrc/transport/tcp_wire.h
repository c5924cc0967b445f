#pragma once

#include <memory>
#include <optional>

#include "transport/frames.h"
#include "transport/switchboard.h"

namespace crossdock {

// Shipments as frames on TCP links. The kernel's socket buffer caps the bytes in flight.
class TcpWire : public Wire, protected Switchboard::Client {
 public:
  // `window` is where frames may write.
  TcpWire(Switchboard switchboard, int ranks, std::span<std::byte> window);

  bool ready(int peer) override;
  void post(int peer, const Shipment& shipment) override;
  void say_last_words(const std::string& words) override;
  bool progress(Receiver& receiver, bool woken) override;
  [[nodiscard]] bool flushed() const override { return unflushed_.empty(); }
  [[nodiscard]] int descriptor() const override { return poller_.descriptor(); }

 protected:
  // For a wire that uses these links only to meet its peers and to notice their end.
  virtual Rider introduce(int /*peer*/) { return {}; }
  Rider admit(int peer, const Rider& rider, Descriptor socket) override;
  void connected(int peer, const Rider& rider, Descriptor socket) override;
  // progress() is woken by this too.
  void also_watch(int descriptor);
  [[nodiscard]] bool has_closed(int peer) const { return outbound_[peer] && outbound_[peer]->closed; }

 private:
  struct Outbound {
    static constexpr size_t kFrames = 64;
    static constexpr size_t kPieces = 256;

    Descriptor socket;  // none until the peer has answered
    // One more of each than shipments may take, for the last words.
    std::array<Frame, kFrames + 1> frames;
    std::array<iovec, kPieces + 2> pieces;
    size_t frame_count = 0;
    size_t piece_count = 0;
    size_t first_unsent = 0;
    bool full = false;  // the socket has refused bytes, and not yet asked for more
    bool closed = false;
    bool mourned = false;
  };

  struct Inbound {
    Descriptor socket;
    FrameReader reader;
  };

  enum class Source : uint32_t { kSwitchboard, kInbound, kOutbound, kOther };

  void watch(int descriptor, uint32_t events, Source source, int peer = 0);
  void queue(int peer, const Frame& frame, std::span<const iovec> body);
  // Returns whether nothing is left to send.
  bool flush(int peer, Receiver& receiver);
  void receive(int peer, Receiver& receiver);

  Switchboard switchboard_;
  std::span<std::byte> window_;
  Poller poller_;
  std::vector<std::unique_ptr<Outbound>> outbound_;
  std::vector<std::unique_ptr<Inbound>> inbound_;
  std::vector<int> unflushed_;
  std::optional<std::string> last_words_;
};

}  // namespace crossdock
