#pragma once

#include "algorithms/collective.h"
#include "algorithms/far_lanes.h"
#include "algorithms/pipeline.h"

namespace crossdock {

// Pulls a chunk from those of a host's ranks for which `writes(rank)` holds, each to its `piece(rank)`.
// This rank's own comes from `own`.
template <class Executor, class Writes, class PieceOf>
CROSSDOCK_SHARED bool pull_pieces(Executor& ex, const Relay& relay, uint32_t chunk, uint32_t chunks, int host,
                                  const std::byte* own, Writes writes, PieceOf piece_from) {
  if (!relay.await_host(ex, chunk, host, writes)) {
    return false;
  }
  const int seats = atlas_of(ex).seats(host);
  CROSSDOCK_NO_UNROLL
  for (int i = 0; i < seats; ++i) {
    const int writer = atlas_of(ex).member(host, (ex.context.seat + i) % seats);
    const Piece piece = piece_from(writer);
    const std::byte* from = writer == ex.rank() ? own : relay.slot(ex, writer, chunk);
    copy_in_steps(ex, piece.data, from, from != piece.data ? piece.bytes : 0, {Place::kRing, Place::kTensor});
    count_pulled(ex, writer, piece.bytes);
  }
  return relay.release_host(ex, chunk, host, chunks);
}

// all_gather across hosts: a message crosses to each host once, and its ranks pull it.
class FarShare : public Collective, public Far {
 public:
  FarShare(const Geometry& geometry, const Operation& operation) {
    const Atlas& atlas = *geometry.atlas;
    const uint32_t slot = geometry.fit_slot(geometry.ring.slot, atlas.most_lanes());
    const uint32_t hosts = atlas.hosts();
    const uint64_t bytes = longest(operation.received, atlas.ranks());
    piece_bytes_ = Cutter(geometry, slot, hosts).piece(bytes);
    const uint64_t chunks = ceil_div(bytes, piece_bytes_);
    const Flight flight = geometry.flight(geometry.ring, slot, atlas.most_lanes(), chunks);
    relay_ = Relay({0, slot, flight.depth});
    pipeline_ = {chunks, flight.lag, {1, hosts}};
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return pipeline_.tasks(); }

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    const Task task = pipeline_[ticket];
    const Piece mine = piece_of(ex.context.sent[ex.rank()], task.chunk, piece_bytes_);
    if (task.stage == 1) {
      // A credit is for a whole host, so a writer with a short message still takes part in every chunk.
      return pull_pieces(
          ex, relay_, task.chunk, pipeline_.chunks(), host_before(ex, task.index), mine.data,
          [](int /*writer*/) { return true; },
          [&](int writer) { return piece_of(ex.context.received[writer], task.chunk, piece_bytes_); });
    }
    if (!relay_.await_room(ex, task.chunk)) {
      return false;
    }
    copy_in_steps(ex, relay_.slot(ex, ex.rank(), task.chunk), mine.data, mine.bytes,
                  {Place::kTensor, Place::kRing});
    return relay_.publish(ex, task.chunk, [&](int /*host*/) { return Cargo::plain(mine.bytes); });
  }

 private:
  uint32_t piece_bytes_;
  Relay relay_;
  Pipeline<2> pipeline_;
};

}  // namespace crossdock
