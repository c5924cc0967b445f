#pragma once

#include "algorithms/collective.h"
#include "algorithms/pipeline.h"

namespace crossdock {

// all_gather and broadcast: a rank publishes its message once in its ring, and the others pull it.
class Share : public Collective {
 public:
  Share(const Geometry& geometry, const Operation& operation) : root_(operation.received.only) {
    const uint32_t ranks = geometry.ranks();
    const uint32_t slot = geometry.fit_slot(geometry.ring.slot, 1);
    const uint32_t writers = root_ == Spans::kEveryone ? ranks : 1;
    const uint64_t bytes = longest(operation.received, geometry.ranks());
    piece_bytes_ = Cutter(geometry, slot, writers).piece(bytes);
    const uint64_t chunks = ceil_div(bytes, piece_bytes_);
    // The rings that nobody writes leave their share of the cache to the root's.
    const uint32_t shares = lesser(ranks / writers, kMostShares);
    const Flight flight = geometry.flight(geometry.ring.times(shares), slot, 1, chunks);
    ring_ = {geometry.layout.payload(), slot, flight.depth};
    pipeline_ = {chunks, flight.lag, {ranks > 1 ? 1U : 0U, writers}};
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return pipeline_.tasks(); }

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    const Task task = pipeline_[ticket];
    const bool sends = task.stage == 0;
    const int writer = root_ == Spans::kEveryone ? ex.everyone().at(task.index, ex.ranks()) : root_;
    const Span mine = ex.context.sent[ex.rank()];
    const Span span = sends ? mine : ex.context.received[writer];
    const Piece piece = piece_of(span, task.chunk, piece_bytes_);
    if (piece.bytes == 0) {
      return true;
    }
    const bool reused = uint64_t{ring_.next_in_slot(task.chunk)} * piece_bytes_ < span.bytes;
    const Turn turn =
        sends ? ring_.write(task.chunk, ex.others()) : ring_.read(task.chunk, {writer, 1}, reused);
    const Transfer transfer = !sends && writer == ex.rank()
                                  ? Transfer::own(piece_of(mine, task.chunk, piece_bytes_).data, piece)
                                  : Transfer{turn, Place::kRing, ring_.slot(ex, writer, turn), piece};
    return transfer.run(ex);
  }

 private:
  static constexpr uint32_t kMostShares = 4;

  int root_;
  uint32_t piece_bytes_;
  Ring ring_{};
  Pipeline<2> pipeline_;
};

}  // namespace crossdock
