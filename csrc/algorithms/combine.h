#pragma once

#include "algorithms/lanes.h"
#include "algorithms/pipeline.h"
#include "algorithms/summing.h"

namespace crossdock {

// Combine on one host. An expert's rank adds up its own rows for a token, in top-k order, and pushes that
// partial to the token's owner. The owner adds the partials, ordered by the last top-k slot that each
// rank holds.
class Combine : public Summing {
 public:
  Combine(const Geometry& geometry, const Arguments& arguments)
      : Summing(geometry, allowance(geometry, arguments.plan), arguments, geometry.ranks()) {
    const uint32_t ranks = geometry.ranks();
    const uint32_t slot = chunks_.slot_bytes();
    const Flight flight = geometry.flight(allowance(geometry, a_.plan), slot, ranks, chunks_.bound());
    inboxes_ = {geometry.layout.payload(), slot, flight.depth};
    pipeline_ = {chunks_.count(), flight.lag, {ranks, 1}};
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
    RowChunk chunk = chunks_.at(task.chunk, reach);
    const bool pushes = task.stage == 0;
    const int owner = ex.everyone().at(task.index, ex.ranks());
    const Turn turn =
        pushes ? inboxes_.write(task.chunk, {owner, 1})
               : inboxes_.read(task.chunk, ex.everyone(), inboxes_.next_in_slot(task.chunk) < reach.chunks);
    const int biases = kOpen && !pushes ? a_.bias_count : 0;
    if (pushes) {
      std::byte* slot = inboxes_.slot(ex, owner, ex.rank(), turn);
      list_rows<kOpen>(ex, chunk, owner, [&](int token) {
        ex.peer_bytes_sent += owner != ex.rank() ? chunk.bytes : 0;
        return chunks_.row_in(slot, token);
      });
    } else {
      chunk.tokens = chunk.tokens_below(a_.plan.tokens);
      list_partials(ex, chunk, turn, biases);
    }
    if (!turn.begin(ex)) {
      return false;
    }
    if (a_.returns_values && chunk.piece == 0) {
      pushes ? send_values(ex, chunk, owner, turn) : receive_values(ex, chunk, turn);
    }
    ex.weighted_sum({chunk.tokens, a_.plan.top_k + biases, chunk.bytes, aligned_}, a_.dtype,
                    pushes ? a_.weights : nullptr,
                    pushes ? Flow{Place::kTensor, Place::kInbox}
                           : Flow{biases > 0 ? Place::kTensor : Place::kInbox, Place::kTensor});
    turn.end(ex);
    return true;
  }

  // With more ranks than top-k slots, most rows of an inbox stay empty. With one row for each token, a task's
  // time is mostly its trips to the plan, so it takes as many tokens as a dispatch's may.
  static Allowance allowance(const Geometry& geometry, const Plan& plan) {
    Allowance wanted = geometry.inboxes.times(std::clamp(geometry.ranks() / plan.top_k, 1, Batch::kRows));
    wanted.slot = greater(wanted.slot, plan.ledger.by_rank ? geometry.ring.slot : 0);
    return wanted;
  }

  // Each of this rank's tokens, from its partials.
  template <class Executor>
  CROSSDOCK_SHARED void list_partials(Executor& ex, const RowChunk& chunk, const Turn& turn,
                                      int biases) const {
    const Plan& plan = a_.plan;
    const int fan = plan.top_k + biases;
    Batch& batch = ex.batch();
    for_lanes(ex, chunk.tokens * plan.top_k, [&](int i) {
      const Choice choice = plan.choices[(chunk.first_token * plan.top_k) + i];
      const int token = i / plan.per_token;
      if (i % plan.per_token == 0) {
        list_token(ex, chunk, token, fan);
        batch.count[token] = biases + choice.turns;
      }
      if (choice.turn != Choice::kNoTurn) {
        batch.link[(token * fan) + biases + choice.turn] =
            chunks_.row_in(inboxes_.slot(ex, ex.rank(), choice.rank, turn), token);
      }
    });
  }

  template <class Executor>
  CROSSDOCK_SHARED void send_values(Executor& ex, const RowChunk& chunk, int owner, const Turn& turn) const {
    auto* values = chunks_.notes_in<float>(inboxes_.slot(ex, owner, ex.rank(), turn));
    const Batch& batch = ex.batch();
    for_lanes(ex, chunk.tokens * a_.plan.top_k, [&](int link) {
      if (link % a_.plan.per_token < batch.count[link / a_.plan.per_token]) {
        values[link] = a_.row_values[batch.index[link]];
      }
    });
  }

  template <class Executor>
  CROSSDOCK_SHARED void receive_values(Executor& ex, const RowChunk& chunk, const Turn& turn) const {
    const int first = chunk.first_token * a_.plan.top_k;
    for_lanes(ex, chunk.tokens * a_.plan.top_k, [&](int i) {
      const Choice choice = a_.plan.choices[first + i];
      float value = 0;
      if (choice.rank != Choice::kNowhere) {
        const auto* values = chunks_.notes_in<float>(inboxes_.slot(ex, ex.rank(), choice.rank, turn));
        value = values[i - (i % a_.plan.per_token) + choice.ordinal];
      }
      a_.slot_values[first + i] = value;
    });
  }

  Inboxes inboxes_;
  Pipeline<2> pipeline_;
};

}  // namespace crossdock
