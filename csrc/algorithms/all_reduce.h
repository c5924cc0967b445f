#pragma once

#include "algorithms/collective.h"
#include "algorithms/pipeline.h"

namespace crossdock {

// A chunk has one piece per rank. Each piece is pushed to its rank, reduced there once, so that all
// get the same bits, and pulled back from that rank's ring. A rank sends 2(n-1)/n of the bytes.
class AllReduce : public Collective {
 public:
  AllReduce(const Geometry& geometry, const Operation& operation, Reduction reduction)
      : reduction_(reduction) {
    const uint32_t ranks = geometry.ranks();
    const uint32_t slot = geometry.fit_slot(geometry.slot_bytes, ranks + 1);
    const uint32_t depth = geometry.depth(geometry.inbox_bytes, slot, ranks + 1);
    ring_ = {{geometry.layout.payload(), slot, depth}};
    inboxes_ = {{ring_.offset + (slot * depth), slot, depth}};
    const uint64_t share = ceil_div(operation.sent.first.bytes, ranks);
    piece_bytes_ = Cutter(geometry, slot, ranks - 1).piece(share);
    // One rank's input is already its result.
    const uint64_t chunks = ranks > 1 ? ceil_div(share, piece_bytes_) : 0;
    pipeline_ = {geometry, chunks, depth, {ranks - 1, 1, ranks - 1}};
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return pipeline_.tasks(); }

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    const Task task = pipeline_[ticket];
    const int owner = task.stage == 1 ? ex.rank() : ex.others().at(task.index, ex.ranks());
    const Piece piece =
        piece_of(ex.context.sent.first, (uint64_t{task.chunk} * ex.ranks()) + owner, piece_bytes_);
    switch (task.stage) {
      case 0:
        return push(ex, inboxes_, task.chunk, owner, piece);
      case 1:
        return reduce(ex, task.chunk, piece);
      default:
        return pull(ex, ring_, task.chunk, pipeline_.chunks(), owner, piece);
    }
  }

 private:
  template <class Executor>
  CROSSDOCK_SHARED bool reduce(Executor& ex, uint32_t chunk, Piece piece) const {
    if (!ring_.await_room(ex, chunk, ex.others()) ||
        !collect(ex, inboxes_, chunk, ring_.slot(ex, ex.rank(), chunk), piece.data)) {
      return false;
    }
    ex.reduce({1, ex.ranks(), piece.bytes}, reduction_, Target::kWindow, piece.data);
    ring_.publish(ex, chunk, ex.others());
    inboxes_.release(ex, chunk, pipeline_.chunks(), ex.others());
    count_sent(ex, uint64_t{piece.bytes} * ex.others().count);
    return true;
  }

  Reduction reduction_;
  uint32_t piece_bytes_;
  Ring ring_{};
  Inboxes inboxes_{};
  Pipeline<3> pipeline_;
};

}  // namespace crossdock
