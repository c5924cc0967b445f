// Send and recv use a window that only their two ranks share, outside the order of the collectives.
#pragma once

#include "algorithms/collective.h"
#include "algorithms/far_flags.h"

namespace crossdock {

// One direction between the two, as one end sees it: an inbox at the receiver. Its chunks have positions,
// which count up for good. No method waits, so that one executor can serve many ways.
class Way {
 public:
  Way() = default;
  Way(const Station& station, const Geometry& geometry, bool sends)
      : status_(station.status),
        commands_(station.far.commands),
        link_(station.progress),
        peer_(1 - station.rank),
        sends_(sends) {
    const Layout& layout = station.layout;
    // There are no halves here. Across hosts, what is being sent waits in the first, clear of the probe.
    const uint32_t first = is_far() ? layout.payload_bytes() + kProbeRoom : layout.payload();
    const auto room = static_cast<uint32_t>(layout.window_bytes() - first);
    slot_bytes_ = geometry.inboxes.slot - (is_far() ? geometry.inboxes.slot / 16 : 0);
    const uint32_t most = lesser(geometry.max_depth, layout.max_depth() / kStubWords);
    depth_ = std::bit_floor(lesser(room / slot_bytes_, most));
    inbox_ = first;

    std::byte* mine = station.windows + layout.half(station.seat, 0);
    const uint32_t stubs = layout.flag(FlagRow::kInboxReady, 0, 0);
    const uint32_t credits = layout.flag(FlagRow::kInboxCredit, 0, 0);
    awaited_ = reinterpret_cast<Stub*>(mine + (sends ? credits : stubs));
    answered_at_ = sends ? stubs : credits;
    if (is_far()) {
      slots_ = station.far.windows + (sends ? kProbeRoom : first);
    } else {
      std::byte* theirs = station.windows + layout.half(peer_, 0);
      answered_ = reinterpret_cast<Stub*>(theirs + answered_at_);
      slots_ = (sends ? theirs : mine) + first;
    }
  }

  [[nodiscard]] constexpr bool sends() const { return sends_; }
  [[nodiscard]] constexpr bool is_far() const { return commands_ != nullptr; }
  [[nodiscard]] constexpr int peer() const { return peer_; }
  [[nodiscard]] constexpr Status& status() const { return *status_; }
  [[nodiscard]] constexpr uint32_t& link_failed() const { return link_->failed; }
  [[nodiscard]] constexpr CommandQueue* commands() const { return commands_; }

  // An empty message has one too, for its envelope.
  [[nodiscard]] constexpr uint64_t chunks(uint64_t bytes) const {
    return greater(ceil_div(bytes, slot_bytes_), 1);
  }
  [[nodiscard]] CROSSDOCK_SHARED Piece piece(Span message, uint64_t chunk) const {
    return piece_of(message, chunk, slot_bytes_);
  }

  // Whether the slot is free, or its chunk has arrived.
  [[nodiscard]] CROSSDOCK_SHARED bool is_ready(uint64_t position) const {
    const uint64_t lead = sends_ ? depth_ : 0;
    return position < lead || load_flag(awaited_[slot(position)].count) == position - lead + 1;
  }

  // Of a chunk that has arrived, and has no credit yet.
  [[nodiscard]] CROSSDOCK_SHARED Envelope envelope(uint64_t position) const {
    Stub& stub = awaited_[slot(position)];
    return {load_word(stub.envelope.bytes), load_word(stub.envelope.label)};
  }

  // What keeps the peer from doing its part, if anything does. Look at is_ready once more afterwards.
  [[nodiscard]] CROSSDOCK_SHARED Cause obstacle() const {
    const bool departed = load_flag(status_->departed[peer_]) != 0 || load_flag(status_->lost) != 0;
    if (load_flag(status_->abort) != 0) {
      return Cause::kAborted;
    }
    return departed ? Cause::kDeparted : Cause::kNone;
  }

  // Moves a chunk that is ready between its slot and `piece`.
  template <class Executor>
  CROSSDOCK_SHARED void copy(Executor& ex, uint64_t position, Piece piece) const {
    std::byte* data = slots_ + (slot(position) * slot_bytes_);
    const Place place = is_far() ? Place::kRing : Place::kInbox;
    CROSSDOCK_NO_UNROLL
    for (uint32_t at = 0; at < piece.bytes; at += Executor::kWidestCopy) {
      ex.copy((sends_ ? data : piece.data) + at, (sends_ ? piece.data : data) + at,
              lesser(piece.bytes - at, Executor::kWidestCopy),
              sends_ ? Flow{Place::kTensor, place} : Flow{place, Place::kTensor});
    }
  }

  // Tells the peer that a chunk has been copied: that it is there, or that its slot is free.
  template <class Executor>
  CROSSDOCK_SHARED void answer(Executor& ex, uint64_t position, Envelope envelope, uint32_t bytes) const {
    const uint32_t index = slot(position);
    if (!is_far()) {
      if (sends_ && ex.lane() == 0) {
        store_word(answered_[index].envelope.bytes, envelope.bytes);
        store_word(answered_[index].envelope.label, envelope.label);
      }
      return ex.signal_word(answered_[index].count, position + 1);
    }
    ex.sync();
    if (ex.lane() == 0) {
      Cargo cargo = sends_ ? Cargo::plain(bytes) : Cargo{};
      cargo.from = kProbeRoom + (index * slot_bytes_);
      cargo.to = inbox_ + (index * slot_bytes_);
      const auto offset = static_cast<uint32_t>(answered_at_ + (index * sizeof(Stub)));
      // The queue is never full: a slot's next command needs the answer to its last.
      put_command(*commands_, add_relaxed(link_->commands_posted, 1), peer_,
                  {{envelope.bytes, envelope.label, position + 1}, offset, 0, 0, 3}, cargo);
      ex.wake_proxy();
    }
  }

  // As answer, for one lane, where something else orders it after the copy.
  CROSSDOCK_SHARED void credit_unfenced(uint64_t position) const {
    store_word(answered_[slot(position)].count, position + 1);
  }

 private:
  // What stands for a slot at the other end.
  struct Stub {
    Envelope envelope;
    uint64_t count;  // one more than the position, as a flag for the envelope and the slot
    uint64_t unused;
  };

  static constexpr uint32_t kProbeRoom = 2 * kProbeOffset;
  static constexpr uint32_t kStubWords = sizeof(Stub) / sizeof(uint64_t);

  [[nodiscard]] constexpr uint32_t slot(uint64_t position) const {
    return static_cast<uint32_t>(position) & (depth_ - 1);
  }

  std::byte* slots_ = nullptr;
  Stub* awaited_ = nullptr;
  Stub* answered_ = nullptr;
  Status* status_ = nullptr;
  CommandQueue* commands_ = nullptr;
  Progress* link_ = nullptr;  // both ways share it
  uint32_t answered_at_ = 0;
  uint32_t inbox_ = 0;
  uint32_t slot_bytes_ = 0;
  uint32_t depth_ = 0;
  int peer_ = 0;
  bool sends_ = false;
};

}  // namespace crossdock
