#pragma once

#include "algorithms/far_lanes.h"
#include "algorithms/parcel.h"
#include "algorithms/pipeline.h"
#include "algorithms/summing.h"

namespace crossdock {

// Combine across hosts. An expert's rank adds up its own rows for a token, the owner's gateway adds its
// host's partials in the order of seats, and the owner adds those in the order of hosts.
//
// Stages: push, merge for a ward, merge for this rank. A token's note holds the values of its top-k
// slots, and zeros for those that the writer does not hold.
class FarCombine : public Summing, public Far {
 public:
  FarCombine(const Geometry& geometry, const Arguments& arguments)
      : Summing(geometry, geometry.inboxes, arguments, Funnel::lanes(*geometry.atlas)) {
    const Atlas& atlas = *geometry.atlas;
    const uint32_t slot = chunks_.slot_bytes();
    const Flight flight = geometry.flight(geometry.inboxes, slot, Funnel::lanes(atlas), chunks_.bound());
    funnel_ = {atlas, {0, slot, flight.depth}};
    pipeline_ = {
        chunks_.count(),
        flight.lag,
        {static_cast<uint32_t>(atlas.ranks()), static_cast<uint32_t>(atlas.lanes(geometry.host)), 1}};
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return pipeline_.tasks(); }

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    return perform</*kScaled=*/false, /*kOpen=*/false>(ex, pipeline_[ticket],
                                                       {chunks_.most_tokens(), pipeline_.chunks()});
  }

 protected:
  template <bool kScaled, bool kOpen, class Executor>
  CROSSDOCK_SHARED bool perform(Executor& ex, Task task, Reach reach) const {
    const bool pushes = task.stage == 0;
    Funnel::Merge merge{ex.rank(), task.chunk, task.stage == 2};
    if (!merge.last) {
      merge.owner =
          pushes ? ex.everyone().at(task.index, ex.ranks()) : atlas_of(ex).ward(ex.rank(), task.index);
    }
    if (merge.owner == Atlas::kNobody) {
      return true;
    }
    const RowChunk chunk = chunks_.at(task.chunk, reach);
    const Outlet outlet =
        pushes ? funnel_.push(ex, merge.owner, task.chunk) : funnel_.forward(ex, merge.owner, task.chunk);
    const Parcel parcel = Parcel::as_written(outlet.slot(ex), chunk, note_bytes(chunk));
    Batch& batch = ex.batch();
    if ((!merge.last && !outlet.open(ex)) ||
        (!pushes && !funnel_.await_inputs(ex, merge, -1, batch.index.data()))) {
      return false;
    }
    const int tokens = merge.last ? chunk.tokens_below(a_.plan.tokens) : chunk.tokens;
    const int biases = kOpen && merge.last ? a_.bias_count : 0;
    if (pushes) {
      list_rows<kOpen>(ex, chunk, merge.owner, [&](int token) { return parcel.row(token); });
    } else {
      list_partials(ex, merge, chunk, tokens, parcel, biases);
    }
    ex.sync();
    uint32_t mask = 0;
    for (int token = 0; token < tokens; ++token) {
      mask |= batch.count[token] > 0 ? 1U << token : 0;
    }
    if (parcel.note_bytes > 0) {
      pushes ? send_values(ex, tokens, parcel) : merge_values(ex, merge, chunk, tokens, parcel);
    }
    ex.weighted_sum(
        {tokens, a_.plan.top_k + biases, chunk.bytes, aligned_}, a_.dtype, pushes ? a_.weights : nullptr,
        {pushes || biases > 0 ? Place::kTensor : Place::kInbox, merge.last ? Place::kTensor : Place::kRing});
    return (merge.last || outlet.close(ex, parcel.cargo(mask))) &&
           (pushes || funnel_.release_inputs(ex, merge, -1, funnel_.next_in_slot(task.chunk) < reach.chunks));
  }

  [[nodiscard]] constexpr uint32_t note_bytes(const RowChunk& chunk) const {
    return a_.returns_values && chunk.piece == 0
               ? round_up<uint32_t>(a_.plan.top_k * sizeof(float), kVectorBytes)
               : 0;
  }

  // Calls `visit(parcel)` for each input of a merge that has `token`. The batch's indices hold the masks.
  template <class Executor, class Visit>
  CROSSDOCK_SHARED void for_holders(Executor& ex, Funnel::Merge merge, const RowChunk& chunk, int token,
                                    Visit visit) const {
    CROSSDOCK_NO_UNROLL
    for (int input = 0; input < Funnel::inputs(ex, merge); ++input) {
      if (const uint32_t mask = ex.batch().index[input]; has_token(mask, token)) {
        visit(Parcel::as_read(funnel_.slot(ex, merge, input), chunk, note_bytes(chunk),
                              !merge.last || input == home(ex), mask));
      }
    }
  }

  template <class Executor>
  CROSSDOCK_SHARED void list_partials(Executor& ex, Funnel::Merge merge, const RowChunk& chunk, int tokens,
                                      const Parcel& out, int biases) const {
    Batch& batch = ex.batch();
    const int fan = a_.plan.top_k + biases;
    for_lanes(ex, tokens, [&](int token) {
      int count = biases;
      for_holders(ex, merge, chunk, token, [&](const Parcel& in) {
        if (count < fan) {
          batch.link[(token * fan) + count++] = in.row(token);
        }
      });
      batch.count[token] = count;
      batch.row[token] = count > 0 ? out.row(token) : nullptr;
      if (merge.last) {
        list_token(ex, chunk, token, fan);
      }
    });
  }

  template <class Executor>
  CROSSDOCK_SHARED void send_values(Executor& ex, int tokens, const Parcel& out) const {
    const Plan& plan = a_.plan;
    const Batch& batch = ex.batch();
    for_lanes(ex, tokens * plan.top_k, [&](int i) {
      const int token = i / plan.per_token;
      const int slot = i % plan.per_token;
      float value = 0;
      for (int link = i - slot; link < i - slot + batch.count[token]; ++link) {
        value = plan.slots[batch.index[link]] == slot ? a_.row_values[batch.index[link]] : value;
      }
      out.notes<float>(token)[slot] = value;
    });
  }

  template <class Executor>
  CROSSDOCK_SHARED void merge_values(Executor& ex, Funnel::Merge merge, const RowChunk& chunk, int tokens,
                                     const Parcel& out) const {
    const Plan& plan = a_.plan;
    for_lanes(ex, tokens * plan.top_k, [&](int i) {
      const int token = i / plan.per_token;
      const int slot = i % plan.per_token;
      uint32_t bits = 0;
      for_holders(ex, merge, chunk, token,
                  [&](const Parcel& in) { bits |= std::bit_cast<uint32_t>(in.notes<float>(token)[slot]); });
      (merge.last ? a_.slot_values[(chunk.first_token * plan.top_k) + i] : out.notes<float>(token)[slot]) =
          std::bit_cast<float>(bits);
    });
  }

  Funnel funnel_;
  Pipeline<3> pipeline_;
};

}  // namespace crossdock
