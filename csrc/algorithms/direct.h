#pragma once

#include "algorithms/collective.h"
#include "algorithms/packets.h"

namespace crossdock {

// Any collective of short messages: each rank writes straight to every peer, in words that hold four
// bytes of data and a mark. A word needs no fence, and its reader clears it.
//
// That is one hop. A longer all_reduce takes two: each rank reduces a slice, and sends that to all.
class Direct : public Collective {
 public:
  // The data that one task moves, for all peers together. It is staged in scratch to be reduced.
  static constexpr uint32_t kTaskBytes = 32 * kKiB;

  // Messages longer than `limit` are left to another algorithm.
  Direct(const Geometry& geometry, const Operation& operation, Reduction reduction, uint32_t limit)
      : reduction_(reduction), limit_(limit) {
    for (int peer = 0; peer < geometry.ranks(); ++peer) {
      longest_ = greater(longest_, greater(length(operation.sent[peer]), length(operation.received[peer])));
    }
    cut_into_tiles(geometry);
  }

  static constexpr uint64_t slice_of(uint64_t bytes, int ranks) {
    return round_up(ceil_div(bytes, ranks), kVectorBytes);
  }

  // The two-hop all_reduce, in place. Two slices must fit a peer's packets.
  Direct(const Geometry& geometry, uint64_t bytes, Reduction reduction)
      : reduction_(reduction), hops_(2), longest_(slice_of(bytes, geometry.ranks())) {
    cut_into_tiles(geometry);
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return tasks_; }
  [[nodiscard]] constexpr uint32_t packets_per_task(int ranks) const {
    return ceil_div(lesser(tile_, longest_), kPacketData) * ranks;
  }

  template <bool kMayReduce = true, class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t task) const {
    // The lanes form a crew for each peer.
    const int crew = greater(ex.width() / ranks_, 1);
    const int first_peer = ex.lane() / crew;
    const int peer_step = ex.width() / ranks_ > 0 ? ex.ranks() : ex.width();
    Sweep sweep{task * tile_, (ex.lane() - (first_peer * crew)) * kPacketData, crew * kPacketData};
    CROSSDOCK_NO_UNROLL
    for (int hop = 0; hop < hops_; ++hop, sweep.tile_begin += longest_) {
      const bool reduces = kMayReduce && hop == 0 && !reduction_.is_copy();
      // What is already in place stays there: other lanes are reading it.
      const bool in_place =
          !reduces && ex.context.sent[ex.rank()].data == ex.context.received[ex.rank()].data;
      const int skipped = in_place ? ex.rank() : -1;
      CROSSDOCK_NO_UNROLL
      for (int peer = first_peer; peer < ex.ranks(); peer += peer_step) {
        if (peer != skipped) {
          send(ex, peer, part_of(ex.context.sent, hop == 0 ? peer : ex.rank(), task), sweep);
        }
      }
      bool ok = true;
      CROSSDOCK_NO_UNROLL
      for (int peer = first_peer; ok && peer < ex.ranks(); peer += peer_step) {
        Piece part = part_of(ex.context.received, reduces ? ex.rank() : peer, task);
        if (reduces) {
          part = {ex.scratch() + (peer * tile_), round_up(part.bytes, kPacketData)};
        }
        ok = peer == skipped || receive(ex, peer, part, sweep);
      }
      if (!ex.all(ok)) {
        return false;
      }
      if constexpr (kMayReduce) {
        if (reduces) {
          const Piece result = part_of(ex.context.received, ex.rank(), task);
          ex.reduce_scratch(result.data, ex.ranks(), tile_, result.bytes, reduction_);
        }
      }
    }
    return true;
  }

 private:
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

  void cut_into_tiles(const Geometry& geometry) {
    const uint32_t ranks = geometry.ranks();
    const uint32_t share = greater(ceil_div(longest_, geometry.direct_executors), kTaskBytes / 4 / ranks);
    ranks_ = Divisor(ranks);
    tile_ = lesser(round_up(share, kVectorBytes), round_down(kTaskBytes / ranks, kVectorBytes));
    tasks_ = ceil_div(longest_, tile_);
  }

  // A task's part of the message to or from `peer`, or with two hops, of that peer's slice.
  [[nodiscard]] CROSSDOCK_SHARED Piece part_of(const Spans& spans, int peer, uint32_t task) const {
    const Span span = spans[peer];
    const Piece message = hops_ == 1 ? Piece{span.data, length(span)} : piece_of(span, peer, longest_);
    return piece_of({message.data, message.bytes}, task, tile_);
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
  int hops_ = 1;
  uint32_t longest_ = 0;
  Divisor ranks_;
  uint32_t tile_ = 0;
  uint32_t tasks_ = 0;
};

}  // namespace crossdock
