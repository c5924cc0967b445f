#pragma once

#include "algorithms/collective.h"
#include "algorithms/pipeline.h"

namespace crossdock {

// A chunk has one piece per rank. Each piece is pushed to its rank, reduced there once, so that all
// get the same bits, and pulled back from that rank's ring. A rank sends 2(n-1)/n of the bytes.
// In a reduce, only the root pulls, and in return it has no piece.
class AllReduce : public Collective {
 public:
  AllReduce(const Geometry& geometry, const Operation& operation, Reduction reduction)
      : reduction_(reduction), root_(operation.sent.only) {
    const uint32_t ranks = geometry.ranks();
    const bool rooted = root_ != Spans::kEveryone;
    const bool pulls = operation.received.first.bytes > 0;
    const uint64_t share = ceil_div(operation.sent.first.bytes, rooted ? ranks - 1 : ranks);
    Allowance lanes = geometry.inboxes;
    if (rooted) {
      // A root has the most tasks. Let it run well ahead, in pieces as large as a long message can afford.
      lanes.slot = std::clamp<uint64_t>(share / (2 * geometry.executors), lanes.slot, geometry.ring.slot);
      lanes.lead = lanes.held / 2;
    }
    const uint32_t slot = geometry.fit_slot(lanes.slot, ranks + 1);
    piece_bytes_ = Cutter(geometry, slot, ranks - 1).piece(share);
    // One rank's input is already its result.
    const uint64_t chunks = ranks > 1 ? ceil_div(share, piece_bytes_) : 0;
    const Flight flight = geometry.flight(lanes, slot, ranks + 1, chunks);
    ring_ = {geometry.layout.payload(), slot, flight.depth};
    inboxes_ = {ring_.offset + (slot * flight.depth), slot, flight.depth};
    // A reduction is the longest task and leaves the fewest bytes in the cache, so pulls stay further behind.
    const uint32_t pull_lag = geometry.flight({slot, lanes.held, lanes.held}, slot, ranks + 1, chunks).lag;
    pipeline_ = {chunks, flight.lag, pull_lag, {ranks - 1, rooted && pulls ? 0U : 1U, pulls ? ranks - 1 : 0}};
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return pipeline_.tasks(); }

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    const Task task = pipeline_[ticket];
    const int owner = task.stage == 1 ? ex.rank() : ex.others().at(task.index, ex.ranks());
    if (owner == root_) {
      return true;
    }
    const bool rooted = root_ != Spans::kEveryone;
    const int owners = ex.ranks() - (rooted ? 1 : 0);
    const int place = owner - (rooted && owner > root_ ? 1 : 0);
    const Piece piece =
        piece_of(ex.context.sent.first, (uint64_t{task.chunk} * owners) + place, piece_bytes_);
    const bool reused = ring_.next_in_slot(task.chunk) < pipeline_.chunks();
    if (task.stage == 1) {
      const Peers readers = rooted ? Peers{root_, 1} : ex.others();
      return reduce(ex, inboxes_.read(task.chunk, ex.others(), reused), ring_.write(task.chunk, readers),
                    piece);
    }
    const bool pushes = task.stage == 0;
    const Turn turn =
        pushes ? inboxes_.write(task.chunk, {owner, 1}) : ring_.read(task.chunk, {owner, 1}, reused);
    std::byte* slot = pushes ? inboxes_.slot(ex, owner, ex.rank(), turn) : ring_.slot(ex, owner, turn);
    return Transfer{turn, pushes ? Place::kInbox : result_place(), slot, piece}.run(ex);
  }

 private:
  // With one reader, the ring is as good as an inbox.
  [[nodiscard]] constexpr Place result_place() const {
    return root_ == Spans::kEveryone ? Place::kRing : Place::kInbox;
  }

  template <class Executor>
  CROSSDOCK_SHARED bool reduce(Executor& ex, const Turn& in, const Turn& out, Piece piece) const {
    list_inboxes(ex, inboxes_, in, ring_.slot(ex, ex.rank(), out), piece.data);
    if (!out.begin(ex) || !in.begin(ex)) {
      return false;
    }
    ex.reduce(one_row(ex, piece.bytes, is_aligned(piece.data, kVectorBytes)), reduction_,
              {Place::kInbox, result_place(), ex.rank()}, root_ == Spans::kEveryone ? piece.data : nullptr);
    out.end(ex);
    in.end(ex);
    count_sent(ex, uint64_t{piece.bytes} * out.peers.count);
    return true;
  }

  Reduction reduction_;
  int root_;
  uint32_t piece_bytes_;
  Ring ring_{};
  Inboxes inboxes_{};
  Pipeline<3> pipeline_;
};

}  // namespace crossdock
