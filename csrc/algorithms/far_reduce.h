#pragma once

#include "algorithms/far_share.h"

namespace crossdock {

// reduce_scatter, reduce and all_reduce across hosts. Each piece is reduced on every host, crosses once
// from each to its owner, and is reduced there. In an all_reduce the owner then shares it.
//
// Stages: push, merge for a ward, merge for this rank, pull.
class FarReduce : public Collective, public Far {
 public:
  FarReduce(const Geometry& geometry, const Operation& operation, Reduction reduction)
      : shares_(operation.signature.kind == Kind::kAllReduce), on_host_(reduction), at_owner_(reduction) {
    const Atlas& atlas = *geometry.atlas;
    const auto ranks = static_cast<uint32_t>(atlas.ranks());
    const uint32_t lanes = Funnel::lanes(atlas) + (shares_ ? atlas.most_lanes() : 0);
    const uint32_t slot = geometry.fit_slot(geometry.inboxes.slot, lanes);
    const uint64_t bytes = longest(operation.sent, atlas.ranks());
    const uint64_t share = shares_ ? ceil_div(bytes, ranks) : bytes;
    piece_bytes_ = Cutter(geometry, slot, ranks).piece(share);
    const uint64_t chunks = ceil_div(share, piece_bytes_);
    const Flight flight = geometry.flight(geometry.inboxes, slot, lanes, chunks);
    const Slots slots(0, slot, flight.depth);
    funnel_ = {atlas, slots};
    relay_ = Relay(slots.after(Funnel::lanes(atlas)));
    pipeline_ = {chunks,
                 flight.lag,
                 {ranks, static_cast<uint32_t>(atlas.lanes(geometry.host)), 1,
                  shares_ ? static_cast<uint32_t>(atlas.hosts()) : 0}};
    if (reduction.op == ReduceOp::kAverage) {
      // A host's sum might overflow float16 where the average does not.
      (reduction.dtype == DType::kFloat16 ? at_owner_ : on_host_).op = ReduceOp::kSum;
      on_host_.divisor = at_owner_.divisor = static_cast<uint16_t>(ranks);
    }
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return pipeline_.tasks(); }

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    const Task task = pipeline_[ticket];
    const Atlas& atlas = atlas_of(ex);
    if (task.stage == 3) {
      return pull_pieces(
          ex, relay_, task.chunk, pipeline_.chunks(), host_before(ex, task.index),
          input_for(ex, ex.rank(), task.chunk).data,
          [&](int owner) { return travels(ex, owner, task.chunk); },
          [&](int owner) { return input_for(ex, owner, task.chunk); });
    }
    int owner = ex.rank();
    if (task.stage < 2) {
      owner = task.stage == 0 ? ex.everyone().at(task.index, ex.ranks()) : atlas.ward(ex.rank(), task.index);
    }
    if (owner == Atlas::kNobody || !travels(ex, owner, task.chunk)) {
      return true;
    }
    return task.stage == 0 ? push(ex, owner, task.chunk) : merge(ex, {owner, task.chunk, task.stage == 2});
  }

 private:
  [[nodiscard]] CROSSDOCK_SHARED Piece input_for(const ExecutorBase& ex, int owner, uint32_t chunk) const {
    return shares_ ? piece_of(ex.context.sent.first, (uint64_t{chunk} * ex.ranks()) + owner, piece_bytes_)
                   : piece_of(ex.context.sent[owner], chunk, piece_bytes_);
  }

  // The relay's credits are for a whole host, so where it may need any, empty pieces travel too.
  [[nodiscard]] CROSSDOCK_SHARED bool travels(const ExecutorBase& ex, int owner, uint32_t chunk) const {
    return shares_ && pipeline_.chunks() > 1 ? chunk < pipeline_.chunks()
                                             : input_for(ex, owner, chunk).bytes > 0;
  }

  template <class Executor>
  CROSSDOCK_SHARED bool push(Executor& ex, int owner, uint32_t chunk) const {
    const Outlet outlet = funnel_.push(ex, owner, chunk);
    // A gateway reads its own input in place.
    if (outlet.reader == ex.rank()) {
      return true;
    }
    if (!outlet.open(ex)) {
      return false;
    }
    const Piece piece = input_for(ex, owner, chunk);
    copy_in_steps(ex, outlet.slot(ex), piece.data, piece.bytes, {Place::kTensor, Place::kInbox});
    return outlet.close(ex, Cargo::plain(piece.bytes));
  }

  template <class Executor>
  CROSSDOCK_SHARED bool merge(Executor& ex, Funnel::Merge merge) const {
    const Piece input = input_for(ex, merge.owner, merge.chunk);
    const Outlet outlet = funnel_.forward(ex, merge.owner, merge.chunk);
    const bool publishes = merge.last && shares_;
    std::byte* result = outlet.slot(ex);
    if (merge.last) {
      result = shares_ ? relay_.slot(ex, ex.rank(), merge.chunk)
                       : piece_of(ex.context.received[ex.rank()], merge.chunk, piece_bytes_).data;
    }
    const int own = merge.last ? -1 : ex.context.seat;
    const int inputs = Funnel::inputs(ex, merge);
    Batch& batch = ex.batch();
    for_lanes(ex, inputs, [&](int i) { batch.link[i] = i == own ? input.data : funnel_.slot(ex, merge, i); });
    if (ex.lane() == 0) {
      batch.row[0] = result;
      batch.count[0] = inputs;
    }
    if ((!merge.last && !outlet.open(ex)) || (publishes && !relay_.await_room(ex, merge.chunk)) ||
        !funnel_.await_inputs(ex, merge, own, nullptr)) {
      return false;
    }

    const bool aligned = is_aligned(input.data, kVectorBytes) && is_aligned(result, kVectorBytes) &&
                         input.bytes % kVectorBytes == 0;
    ex.reduce({1, inputs, input.bytes, aligned}, merge.last ? at_owner_ : on_host_,
              {Place::kInbox, merge.last && !shares_ ? Place::kTensor : Place::kRing, own},
              publishes ? input.data : nullptr);

    const Cargo cargo = Cargo::plain(input.bytes);
    return (merge.last || outlet.close(ex, cargo)) &&
           (!publishes || relay_.publish(ex, merge.chunk, [&](int /*host*/) { return cargo; })) &&
           funnel_.release_inputs(ex, merge, own,
                                  travels(ex, merge.owner, funnel_.next_in_slot(merge.chunk)));
  }

  bool shares_;
  Reduction on_host_;
  Reduction at_owner_;
  uint32_t piece_bytes_;
  Funnel funnel_;
  Relay relay_;
  Pipeline<4> pipeline_;
};

}  // namespace crossdock
