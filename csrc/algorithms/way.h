// Send and recv use a window that only their two ranks share, outside the order of the collectives.
#pragma once

#include "algorithms/collective.h"
#include "algorithms/far_flags.h"
#include "algorithms/packets.h"

namespace crossdock {

// One direction between the two, as one end sees it: an inbox at the receiver. Its chunks have positions,
// which count up for good. No method waits for the peer's turn, so that one executor can serve many ways.
//
// Each slot has a stub at either end: two words stamped with the lap, which say that a chunk has arrived, and
// of which message, or that it has been taken. Within a host, short messages go as packets, with no fence.
class Way {
 public:
  Way() = default;
  Way(const Station& station, const Geometry& geometry, bool sends)
      : status_(station.status),
        commands_(station.far.commands),
        link_(station.progress),
        longest_short_(station.layout.direct_bytes()),
        peer_(static_cast<int8_t>(1 - station.rank)),
        sends_(sends) {
    const Layout& layout = station.layout;
    // There are no halves here. Across hosts, what is being sent waits in the first, clear of the probe.
    inbox_ = is_far() ? layout.payload_bytes() + kProbeRoom : layout.payload();
    slot_bytes_ = geometry.inboxes.slot - (is_far() ? geometry.inboxes.slot / 16 : 0);
    const auto fits = (layout.window_bytes() - inbox_) / (slot_bytes_ + (is_far() ? 0 : 2 * kShortChunk));
    const uint64_t most = lesser(geometry.inboxes.held / slot_bytes_,
                                 lesser(geometry.max_depth, layout.max_depth() / kStubWords));
    depth_bits_ = static_cast<uint8_t>(std::bit_width(lesser<uint64_t>(fits, most)) - 1);

    std::byte* mine = station.windows + layout.half(station.seat, 0);
    const uint32_t arrivals = layout.flag(FlagRow::kInboxReady, 0, 0);
    const uint32_t credits = layout.flag(FlagRow::kInboxCredit, 0, 0);
    awaited_ = reinterpret_cast<Packet*>(mine + (sends ? credits : arrivals));
    answered_at_ = sends ? arrivals : credits;
    if (is_far()) {
      slots_ = station.far.windows + (sends ? kProbeRoom : inbox_);
    } else {
      std::byte* theirs = station.windows + layout.half(peer_, 0);
      answered_ = reinterpret_cast<Packet*>(theirs + answered_at_);
      slots_ = (sends ? theirs : mine) + inbox_;
    }
  }

  [[nodiscard]] constexpr bool sends() const { return sends_; }
  [[nodiscard]] constexpr bool is_far() const { return commands_ != nullptr; }
  [[nodiscard]] constexpr int peer() const { return peer_; }
  [[nodiscard]] constexpr uint32_t depth() const { return 1U << depth_bits_; }
  [[nodiscard]] constexpr Status& status() const { return *status_; }
  [[nodiscard]] constexpr uint32_t& link_failed() const { return link_->failed; }
  [[nodiscard]] constexpr CommandQueue* commands() const { return commands_; }

  [[nodiscard]] constexpr bool is_short(uint64_t bytes) const { return bytes <= longest_short_; }

  // An empty message has one too, for its envelope.
  [[nodiscard]] constexpr uint64_t chunks(uint64_t bytes) const {
    return greater(ceil_div(bytes, chunk_bytes(bytes)), 1);
  }

  [[nodiscard]] CROSSDOCK_SHARED Piece piece(Span message, uint64_t chunk) const {
    return piece_of(message, chunk, chunk_bytes(message.bytes));
  }

  // Whether the slot is free, or its chunk has arrived. For a receiver, that gives the chunk's envelope.
  [[nodiscard]] CROSSDOCK_SHARED bool is_ready(uint64_t position, Envelope& envelope) const {
    if (sends_ && position < depth()) {
      return true;
    }
    Packet& stub = awaited_[slot(position)];
    const uint64_t wanted = stamp(sends_ ? position - depth() : position);
    const uint64_t bytes = sends_ ? 0 : load_word(stub.low) ^ wanted;
    const uint64_t label = load_flag(stub.high) ^ wanted;
    if (!sends_) {
      envelope = {bytes, label};
    }
    return (bytes | label) <= kFingerprintMask;
  }

  // What keeps the peer from doing its part, if anything does. Look at is_ready once more afterwards.
  [[nodiscard]] CROSSDOCK_SHARED Cause obstacle() const {
    const bool departed = load_flag(status_->departed[peer_]) != 0 || load_flag(status_->lost) != 0;
    if (load_flag(status_->abort) != 0) {
      return Cause::kAborted;
    }
    return departed ? Cause::kDeparted : Cause::kNone;
  }

  // Moves a chunk that is ready between its slot and `piece`. Packets may trail their stub, and `await(take)`
  // is for those. Returns false, on some lanes, if that did.
  template <bool kAllShort = false, class Executor, class Await>
  CROSSDOCK_SHARED bool move(Executor& ex, uint64_t position, Piece piece, Envelope envelope,
                             Await await) const {
    if constexpr (!kAllShort) {
      if (!is_short(envelope.bytes)) {
        copy(ex, slots_ + (slot(position) * slot_bytes_), piece);
        return true;
      }
    }
    auto* packets =
        reinterpret_cast<Packet*>(slots_ + (slot_bytes_ << depth_bits_) + (slot(position) * 2 * kShortChunk));
    const Sweep sweep{ex.lane() * kPacketData, ex.width() * kPacketData};
    if (!sends_) {
      return take_packets(piece.data, piece.bytes, packets, sweep, await);
    }
    put_packets(packets, piece.data, piece.bytes, sweep);
    return true;
  }

  // After a move, tells the peer that the chunk is there, or that its slot is free.
  template <class Executor>
  CROSSDOCK_SHARED void answer(Executor& ex, uint64_t position, Envelope envelope, uint32_t bytes) const {
    const uint32_t index = slot(position);
    const Packet stub{stamp(position) | envelope.bytes, stamp(position) | envelope.label};
    if (is_far()) {
      ex.sync();
      if (ex.lane() == 0) {
        ship(index, stub, bytes);
        ex.wake_proxy();
      }
    } else if (sends_ && is_short(envelope.bytes)) {
      if (ex.lane() == 0) {
        store_packet(answered_[index], stub);
      }
    } else {
      if (sends_ && ex.lane() == 0) {
        store_word(answered_[index].low, stub.low);
      }
      ex.signal_word(answered_[index].high, stub.high);
    }
  }

  // A receiver's answer within a host, by one lane, where something else orders it after the move.
  CROSSDOCK_SHARED void credit_unfenced(uint64_t position) const {
    store_word(answered_[slot(position)].high, stamp(position));
  }

 private:
  static constexpr uint32_t kProbeRoom = 2 * kProbeOffset;
  static constexpr uint32_t kStubWords = sizeof(Packet) / sizeof(uint64_t);
  static constexpr uint32_t kShortChunk = 2 * kKiB;

  [[nodiscard]] constexpr uint32_t chunk_bytes(uint64_t bytes) const {
    return is_short(bytes) ? kShortChunk : slot_bytes_;
  }
  [[nodiscard]] constexpr uint32_t slot(uint64_t position) const {
    return static_cast<uint32_t>(position) & (depth() - 1);
  }
  [[nodiscard]] constexpr uint64_t stamp(uint64_t position) const {
    return fingerprint_stamp(position >> depth_bits_);
  }

  template <class Executor>
  CROSSDOCK_SHARED void copy(Executor& ex, std::byte* slot, Piece piece) const {
    const Place place = is_far() ? Place::kRing : Place::kInbox;
    CROSSDOCK_NO_UNROLL
    for (uint32_t at = 0; at < piece.bytes; at += Executor::kWidestCopy) {
      ex.copy((sends_ ? slot : piece.data) + at, (sends_ ? piece.data : slot) + at,
              lesser(piece.bytes - at, Executor::kWidestCopy),
              sends_ ? Flow{Place::kTensor, place} : Flow{place, Place::kTensor});
    }
  }

  // The queue is never full: a slot's next command needs the answer to its last.
  CROSSDOCK_SHARED_COLD void ship(uint32_t index, Packet stub, uint32_t bytes) const {
    Cargo cargo = sends_ ? Cargo::plain(bytes) : Cargo{};
    cargo.from = kProbeRoom + (index * slot_bytes_);
    cargo.to = inbox_ + (index * slot_bytes_);
    const auto offset = static_cast<uint32_t>(answered_at_ + (index * sizeof stub));
    put_command(*commands_, add_relaxed(link_->commands_posted, 1), peer_,
                {{stub.low, stub.high}, offset, 0, 0, kStubWords}, cargo);
  }

  std::byte* slots_ = nullptr;  // and after them, each slot's packets
  Packet* awaited_ = nullptr;
  Packet* answered_ = nullptr;
  Status* status_ = nullptr;
  CommandQueue* commands_ = nullptr;
  Progress* link_ = nullptr;  // both ways share it
  uint32_t answered_at_ = 0;
  uint32_t inbox_ = 0;
  uint32_t slot_bytes_ = 0;
  uint32_t longest_short_ = 0;
  uint8_t depth_bits_ = 0;
  int8_t peer_ = 0;
  bool sends_ = false;
};

}  // namespace crossdock
