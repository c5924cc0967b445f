#pragma once

#include "algorithms/lanes.h"
#include "algorithms/pipeline.h"
#include "algorithms/row_chunks.h"

namespace crossdock {

// Rows to tokens: combine, and the backward of dispatch. An expert's rank adds up its own rows for a
// token, in top-k order, and pushes that partial to the token's owner. The owner adds the partials,
// ordered by the last top-k slot that each rank holds.
class Combine {
 public:
  struct Arguments {
    Plan plan;
    DType dtype;
    uint64_t row_bytes;
    const std::byte* rows;
    std::byte* tokens;
    const float* weights = nullptr;  // [rows], optional

    // One float per row can travel back to the row's top-k slot.
    bool returns_values = false;
    const float* row_values = nullptr;  // [rows]
    float* slot_values = nullptr;       // [tokens][top_k]
  };

  Combine(const Geometry& geometry, const Arguments& arguments)
      : a_(arguments), chunks_(geometry, a_.plan, a_.row_bytes, sizeof(float), geometry.ranks()) {
    const uint32_t ranks = geometry.ranks();
    const uint32_t slot = chunks_.slot_bytes();
    inboxes_ = {{geometry.layout.payload(), slot, geometry.depth(geometry.inbox_bytes, slot, ranks)}};
    pipeline_ = {geometry, chunks_.count(), inboxes_.depth, {ranks, 1}};
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return pipeline_.tasks(); }

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    const Task task = pipeline_[ticket];
    return task.stage == 0 ? push_partials(ex, task.chunk, ex.everyone().at(task.index, ex.ranks()))
                           : add_partials(ex, task.chunk);
  }

  template <class Use>
  CROSSDOCK_SHARED void for_each_result(const Context& /*context*/, Use use) const {
    use(Span{a_.tokens, a_.plan.tokens * a_.row_bytes});
    if (a_.returns_values) {
      use(Span{reinterpret_cast<std::byte*>(a_.slot_values),
               sizeof(float) * a_.plan.tokens * a_.plan.top_k});
    }
  }

 private:
  template <class Executor>
  CROSSDOCK_SHARED bool push_partials(Executor& ex, uint32_t number, int owner) const {
    const int top_k = a_.plan.top_k;
    const RowChunk chunk = chunks_[number];
    std::byte* slot = inboxes_.slot(ex, owner, ex.rank(), number);
    recall_rows(ex, a_.plan, owner, chunk.first_token, chunk.tokens,
                const_cast<std::byte*>(a_.rows) + chunk.column, a_.row_bytes);
    if (!inboxes_.await_room(ex, number, {owner, 1})) {
      return false;
    }
    // The lane that recalled a link is the one that reads it here.
    Batch& batch = ex.batch();
    for_lanes(ex, chunk.tokens * top_k, [&](int link) {
      const int token = link / top_k;
      if (link % top_k == 0) {
        const bool visits = batch.count[token] > 0;
        batch.row[token] = visits ? chunks_.row_in(slot, token) : nullptr;
        ex.peer_bytes_sent += visits && owner != ex.rank() ? chunk.bytes : 0;
      }
    });
    if (a_.returns_values && chunk.piece == 0) {
      ex.sync();
      for_lanes(ex, chunk.tokens * top_k, [&](int link) {
        if (link % top_k < batch.count[link / top_k]) {
          chunks_.notes_in<float>(slot)[link] = a_.row_values[batch.index[link]];
        }
      });
    }
    ex.weighted_sum({chunk.tokens, top_k, chunk.bytes}, a_.dtype, a_.weights, Target::kWindow);
    inboxes_.publish(ex, number, {owner, 1});
    return true;
  }

  template <class Executor>
  CROSSDOCK_SHARED bool add_partials(Executor& ex, uint32_t number) const {
    const int top_k = a_.plan.top_k;
    const RowChunk chunk = chunks_[number];
    const int tokens = chunk.tokens_below(a_.plan.tokens);
    const int first_slot = chunk.first_token * top_k;
    Batch& batch = ex.batch();
    for_lanes(ex, tokens * top_k, [&](int i) {
      const Choice choice = a_.plan.choices[first_slot + i];
      const int token = i / top_k;
      if (i % top_k == 0) {
        batch.row[token] = a_.tokens + ((chunk.first_token + token) * a_.row_bytes) + chunk.column;
        batch.count[token] = choice.turns;
      }
      if (choice.turn != Choice::kNoTurn) {
        batch.link[(token * top_k) + choice.turn] =
            chunks_.row_in(inboxes_.slot(ex, ex.rank(), choice.rank, number), token);
      }
    });
    if (!inboxes_.await_chunk(ex, number, ex.everyone())) {
      return false;
    }
    for_lanes(ex, a_.returns_values && chunk.piece == 0 ? tokens * top_k : 0, [&](int i) {
      const Choice choice = a_.plan.choices[first_slot + i];
      float value = 0;
      if (choice.rank != Choice::kNowhere) {
        std::byte* slot = inboxes_.slot(ex, ex.rank(), choice.rank, number);
        value = chunks_.notes_in<float>(slot)[i - (i % top_k) + choice.ordinal];
      }
      a_.slot_values[first_slot + i] = value;
    });
    ex.weighted_sum({tokens, top_k, chunk.bytes}, a_.dtype, nullptr, Target::kResult);
    inboxes_.release(ex, number, pipeline_.chunks(), ex.everyone());
    return true;
  }

  Arguments a_;
  RowChunks chunks_;
  Inboxes inboxes_{};
  Pipeline<2> pipeline_;
};

}  // namespace crossdock
