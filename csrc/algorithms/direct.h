#pragma once

#include "algorithms/collective.h"
#include "algorithms/packets.h"

namespace crossdock {

// Any collective of short messages, in one hop: each rank writes straight to every peer, in words
// that hold four bytes of data and a mark. A word needs no fence, and its reader clears it.
class Direct : public Collective {
 public:
  // The data that one task moves, for all peers together. It is staged in scratch to be reduced.
  static constexpr uint32_t kTaskBytes = 32 * kKiB;

  Direct() = default;
  // Messages longer than `limit` are left to another algorithm.
  Direct(const Operation& operation, int ranks, Reduction reduction, uint32_t limit,
         uint32_t executors)
      : reduction_(reduction), limit_(limit) {
    for (int peer = 0; peer < ranks; ++peer) {
      longest_ = greater(longest_, greater(length(operation.sent[peer]),
                                           length(operation.received[peer])));
    }
    const uint32_t share = greater(ceil_div(longest_, executors), kTaskBytes / 4 / ranks);
    tile_ = lesser(round_up(share, kVector), round_down(kTaskBytes / ranks, kVector));
    tasks_ = ceil_div(longest_, tile_);
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return tasks_; }
  [[nodiscard]] constexpr uint32_t packets_per_task(int ranks) const {
    return ceil_div(lesser(tile_, longest_), kPacketData) * ranks;
  }

  template <bool kMayReduce = true, class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t task) const {
    // The lanes form a crew for each peer.
    const int crew = greater(ex.width() / ex.ranks(), 1);
    const int crews = ex.width() / crew;
    const int first_peer = ex.lane() / crew;
    const Sweep sweep{task * tile_, ex.lane() % crew * kPacketData, crew * kPacketData};
    for (int peer = first_peer; peer < ex.ranks(); peer += crews) {
      send(ex, peer, part_of(ex.context.sent[peer], task), sweep);
    }
    bool ok = true;
    for (int peer = first_peer; ok && peer < ex.ranks(); peer += crews) {
      Piece part = part_of(ex.context.received[peer], task);
      if (kMayReduce && !reduction_.is_copy()) {
        part = {ex.scratch() + (peer * tile_), round_up(part.bytes, kPacketData)};
      }
      ok = receive(ex, peer, part, sweep);
    }
    if (!ex.all(ok)) {
      return false;
    }
    if constexpr (kMayReduce) {
      if (!reduction_.is_copy()) {
        const Piece result = piece_of(ex.context.received[ex.rank()], task, tile_);
        ex.reduce_scratch(result.data, ex.ranks(), tile_, result.bytes, reduction_);
      }
    }
    return true;
  }

 private:
  static constexpr uint32_t kVector = 16;
  static constexpr uint32_t kPacketData = 8;
  static constexpr uint32_t kInFlight = 4;  // loads that a lane issues before it uses the first
  static constexpr uint64_t kMark = uint64_t{1} << 32;

  // Which bytes of a tile one lane moves.
  struct Sweep {
    uint32_t tile_begin;
    uint32_t first;
    uint32_t step;
  };

  [[nodiscard]] CROSSDOCK_SHARED uint32_t length(Span span) const {
    return span.bytes <= limit_ ? static_cast<uint32_t>(span.bytes) : 0;
  }

  [[nodiscard]] CROSSDOCK_SHARED Piece part_of(Span span, uint32_t task) const {
    return piece_of({span.data, length(span)}, task, tile_);
  }

  CROSSDOCK_SHARED static Packet* packets_in(const ExecutorBase& ex, int reader, int writer, Sweep sweep) {
    return ex.window<Packet>(reader, ex.context.layout.packets(writer)) + (sweep.tile_begin / kPacketData);
  }

  template <class Executor>
  CROSSDOCK_SHARED static void send(Executor& ex, int peer, Piece part, Sweep sweep) {
    Packet* packets = packets_in(ex, peer, ex.rank(), sweep);
    ex.peer_bytes_sent += sweep.first == 0 && peer != ex.rank() ? part.bytes : 0;
    for (uint32_t first = sweep.first; first < part.bytes; first += kInFlight * sweep.step) {
      std::array<uint64_t, kInFlight> data;
      CROSSDOCK_UNROLL
      for (uint32_t i = 0; i < kInFlight; ++i) {
        const uint32_t at = first + (i * sweep.step);
        data[i] = at < part.bytes ? load_bytes(part.data + at, part.bytes - at) : 0;
      }
      CROSSDOCK_UNROLL
      for (uint32_t i = 0; i < kInFlight; ++i) {
        if (const uint32_t at = first + (i * sweep.step); at < part.bytes) {
          store_packet(packets[at / kPacketData], {kMark | (data[i] % kMark), kMark | (data[i] / kMark)});
        }
      }
    }
  }

  template <class Executor>
  CROSSDOCK_SHARED static bool receive(Executor& ex, int peer, Piece part, Sweep sweep) {
    Packet* packets = packets_in(ex, ex.rank(), peer, sweep);
    for (uint32_t first = sweep.first; first < part.bytes; first += kInFlight * sweep.step) {
      // Takes all of the lane's next packets, or none.
      auto take = [&] {
        std::array<Packet, kInFlight> seen;
        uint64_t marks = kMark;
        CROSSDOCK_UNROLL
        for (uint32_t i = 0; i < kInFlight; ++i) {
          const uint32_t at = first + (i * sweep.step);
          seen[i] = at < part.bytes ? load_packet(packets[at / kPacketData]) : Packet{kMark, kMark};
        }
        CROSSDOCK_UNROLL
        for (uint32_t i = 0; i < kInFlight; ++i) {
          marks &= seen[i].low & seen[i].high;
        }
        CROSSDOCK_UNROLL
        for (uint32_t i = 0; i < kInFlight; ++i) {
          if (const uint32_t at = first + (i * sweep.step); marks != 0 && at < part.bytes) {
            store_packet(packets[at / kPacketData], {});
            store_bytes(part.data + at, (seen[i].low % kMark) | (seen[i].high * kMark), part.bytes - at);
          }
        }
        return marks != 0;
      };
      if (!await(ex, peer, take)) {
        return false;
      }
    }
    return true;
  }

  Reduction reduction_;
  uint32_t limit_ = 0;
  uint32_t longest_ = 0;
  uint32_t tile_ = 0;
  uint32_t tasks_ = 0;
};

}  // namespace crossdock
