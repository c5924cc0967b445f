#pragma once

#include "algorithms/collective.h"
#include "algorithms/pipeline.h"

namespace crossdock {

// all_gather and broadcast: a rank publishes its message once in its ring, and the others pull it.
class Share : public Collective {
 public:
  Share(const Geometry& geometry, const Operation& operation) : root_(operation.received.only) {
    const uint32_t ranks = geometry.ranks();
    const uint32_t slot = geometry.fit_slot(geometry.slot_bytes, 1);
    const uint32_t writers = root_ == Spans::kEveryone ? ranks : 1;
    // The rings that nobody writes leave their share of the cache to the root's.
    const uint32_t budget = geometry.ring_bytes * lesser(ranks / writers, kMostShares);
    ring_ = {{geometry.layout.payload(), slot, geometry.depth(budget, slot, 1)}};
    const uint64_t bytes = longest(operation.received, geometry.ranks());
    piece_bytes_ = Cutter(geometry, slot, writers).piece(bytes);
    pipeline_ = {geometry, ceil_div(bytes, piece_bytes_), ring_.depth, {ranks > 1 ? 1U : 0U, writers}};
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return pipeline_.tasks(); }

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    const Task task = pipeline_[ticket];
    const Piece mine = piece_of(ex.context.sent[ex.rank()], task.chunk, piece_bytes_);
    if (task.stage == 0) {
      return mine.bytes == 0 || publish(ex, task.chunk, mine);
    }
    const int writer = root_ == Spans::kEveryone ? ex.everyone().at(task.index, ex.ranks()) : root_;
    const Span span = ex.context.received[writer];
    const Piece piece = piece_of(span, task.chunk, piece_bytes_);
    if (piece.bytes == 0) {
      return true;
    }
    if (writer != ex.rank()) {
      const auto chunks = static_cast<uint32_t>(ceil_div(span.bytes, piece_bytes_));
      return pull(ex, ring_, task.chunk, chunks, writer, piece);
    }
    if (piece.data != mine.data) {
      ex.copy(piece.data, mine.data, piece.bytes, Target::kResult);
    }
    return true;
  }

 private:
  static constexpr uint32_t kMostShares = 8;

  template <class Executor>
  CROSSDOCK_SHARED bool publish(Executor& ex, uint32_t chunk, Piece piece) const {
    if (!ring_.await_room(ex, chunk, ex.others())) {
      return false;
    }
    ex.copy(ring_.slot(ex, ex.rank(), chunk), piece.data, piece.bytes, Target::kWindow);
    ring_.publish(ex, chunk, ex.others());
    count_sent(ex, uint64_t{piece.bytes} * ex.others().count);
    return true;
  }

  int root_;
  uint32_t piece_bytes_;
  Ring ring_{};
  Pipeline<2> pipeline_;
};

}  // namespace crossdock
