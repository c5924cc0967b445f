#pragma once

#include "algorithms/collective.h"
#include "algorithms/packets.h"

namespace crossdock {

// Any collective of short messages: each rank writes straight to every peer, in packets.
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
    if (const Spans& sent = operation.sent; tasks_ == 1 && sent.table == nullptr) {
      leading_bytes_ = length(sent.first) * (sent.stride != 0 ? geometry.ranks() : 1);
    }
  }

  // Given a rank's longest message. One hop sends every peer the whole of an all_reduce, which is free only
  // while latency rules.
  static constexpr bool takes_one_hop(const Geometry& geometry, Kind kind, uint64_t bytes) {
    constexpr uint64_t kMostCopied = 128 * kKiB;
    return geometry.atlas == nullptr && bytes <= geometry.layout.direct_bytes() &&
           (kind != Kind::kAllReduce || geometry.ranks() <= 2 || bytes * geometry.ranks() <= kMostCopied);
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
  // From the start of the input, what is worth fetching before a task is known.
  [[nodiscard]] constexpr uint32_t leading_bytes() const { return leading_bytes_; }
  [[nodiscard]] constexpr uint32_t packets_per_task(int ranks) const {
    return ceil_div(lesser(tile_, longest_), kPacketData) * ranks;
  }

  template <bool kMayReduce = true, class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t task) const {
    return run_tile<kMayReduce>(ex, ex.context.sent, ex.context.received, task, 0);
  }

  // `sent` and `received` give a Span for each peer. Their data has the packets from byte `offset` on.
  template <bool kMayReduce, class Executor, class Side>
  CROSSDOCK_SHARED bool run_tile(Executor& ex, const Side& sent, const Side& received, uint32_t task,
                                 uint32_t offset) const {
    // The lanes form a crew for each peer. A power of two spares them a division.
    const int crew_bits = highest_bit((ex.width() / ranks_) | 1U);
    const int crew = 1 << crew_bits;
    const int first_peer = ex.lane() >> crew_bits;
    const int peer_step = ex.width() / ranks_ > 0 ? ex.ranks() : ex.width();
    uint32_t tile_begin = offset + (task * tile_);
    const Sweep sweep{(ex.lane() - (first_peer * crew)) * kPacketData, crew * kPacketData};
    CROSSDOCK_NO_UNROLL
    for (int hop = 0; hop < hops_; ++hop, tile_begin += longest_) {
      const bool reduces = kMayReduce && hop == 0 && !reduction_.is_copy();
      auto source = [&](int peer) { return part_of(sent, hop == 0 ? peer : ex.rank(), task); };
      CROSSDOCK_NO_UNROLL
      for (int peer = first_peer; peer < ex.ranks(); peer += peer_step) {
        if (peer != ex.rank()) {
          const Piece part = source(peer);
          ex.peer_bytes_sent += sweep.first == 0 ? part.bytes : 0;
          put_packets(packets_in(ex, peer, ex.rank(), tile_begin), part.data, part.bytes, sweep);
        }
      }
      bool ok = true;
      CROSSDOCK_NO_UNROLL
      for (int peer = first_peer; ok && peer < ex.ranks(); peer += peer_step) {
        Piece part = part_of(received, reduces ? ex.rank() : peer, task);
        if (reduces) {
          part = {ex.scratch() + (peer * tile_), round_up(part.bytes, kPacketData)};
        }
        if (peer != ex.rank()) {
          ok = take_packets(part.data, part.bytes, packets_in(ex, ex.rank(), peer, tile_begin), sweep,
                            [&](auto take) { return await(ex, peer, take); });
        } else if (const Piece own = source(peer); own.data != part.data) {
          for_packet_data(own.data, own.bytes, sweep, [&](uint32_t at, uint64_t data) {
            store_bytes(part.data + at, data, part.bytes - at);
          });
        }
      }
      if (!ex.all(ok)) {
        return false;
      }
      if constexpr (kMayReduce) {
        if (reduces) {
          const Piece result = part_of(received, ex.rank(), task);
          ex.reduce_scratch(result.data, ex.ranks(), tile_, result.bytes, reduction_);
        }
      }
    }
    return true;
  }

 private:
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
  template <class Side>
  [[nodiscard]] CROSSDOCK_SHARED Piece part_of(const Side& spans, int peer, uint32_t task) const {
    const Span span = spans[peer];
    const Piece message = hops_ == 1 ? Piece{span.data, length(span)} : piece_of(span, peer, longest_);
    return piece_of({message.data, message.bytes}, task, tile_);
  }

  CROSSDOCK_SHARED static Packet* packets_in(const ExecutorBase& ex, int reader, int writer, uint32_t at) {
    return ex.window<Packet>(reader, ex.context.layout.packets(writer)) + (at / kPacketData);
  }

  Reduction reduction_;
  uint32_t limit_ = 0;
  int hops_ = 1;
  uint32_t longest_ = 0;
  Divisor ranks_;
  uint32_t tile_ = 0;
  uint32_t tasks_ = 0;
  uint32_t leading_bytes_ = 0;
};

}  // namespace crossdock
