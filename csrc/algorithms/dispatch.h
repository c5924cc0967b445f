#pragma once

#include "algorithms/lanes.h"
#include "algorithms/pipeline.h"
#include "algorithms/row_chunks.h"

namespace crossdock {

// Tokens to rows: dispatch, and the backward of combine. A rank copies each token once into its
// ring. Every rank reads the tokens that it needs, once, and stores them in their final rows.
//
// The first time, labels travel with the tokens, and readers complete their plan from them.
class Dispatch {
 public:
  struct Arguments {
    Plan plan;
    uint64_t row_bytes;
    const std::byte* tokens;
    std::byte* rows;

    // For a plan that is not complete yet.
    const Prefixes* prefixes = nullptr;
    const float* token_weights = nullptr;  // [tokens][top_k], optional
    float* row_weights = nullptr;          // [rows]

    // For a ScaledDispatch. Its dots are [dot_pieces()][rows], to be summed over pieces.
    Scaling scaling{};
  };

  Dispatch(const Geometry& geometry, const Arguments& arguments)
      : a_(arguments),
        labelled_(arguments.prefixes != nullptr),
        prefixes_(labelled_ ? *arguments.prefixes : Prefixes{}),
        chunks_(chunks_for(geometry, a_.plan, a_.row_bytes)) {
    const uint32_t slot = chunks_.slot_bytes();
    ring_ = {{geometry.layout.payload(), slot, geometry.depth(geometry.ring_bytes, slot, 1)}};
    pipeline_ = {geometry, chunks_.count(), ring_.depth, {1, static_cast<uint32_t>(geometry.ranks())}};
  }

  static uint32_t dot_pieces(const Geometry& geometry, const Plan& plan, uint64_t row_bytes) {
    return chunks_for(geometry, plan, row_bytes).pieces();
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return pipeline_.tasks(); }

  template <bool kScaled = false, class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    const Task task = pipeline_[ticket];
    return task.stage == 0 ? publish(ex, task.chunk)
                           : pull<kScaled>(ex, task.chunk, ex.everyone().at(task.index, ex.ranks()));
  }

  template <class Use>
  CROSSDOCK_SHARED void for_each_result(const Context& /*context*/, Use use) const {
    const uint64_t floats = a_.plan.rows * sizeof(float);
    use(Span{a_.rows, a_.plan.rows * a_.row_bytes});
    if (a_.row_weights != nullptr) {
      use(Span{reinterpret_cast<std::byte*>(a_.row_weights), floats});
    }
    if (a_.scaling.dots != nullptr) {
      use(Span{reinterpret_cast<std::byte*>(a_.scaling.dots), floats * chunks_.pieces()});
    }
  }

 private:
  // A Choice as it travels, counted from the owner's first token.
  struct alignas(16) Label {
    int16_t expert;
    uint8_t ordinal;
    uint8_t siblings;
    float weight;
    uint32_t place;
    uint32_t entry;
  };

  static RowChunks chunks_for(const Geometry& geometry, const Plan& plan, uint64_t row_bytes) {
    return {geometry, plan, row_bytes, sizeof(Label), 1};
  }

  template <class Executor>
  CROSSDOCK_SHARED bool publish(Executor& ex, uint32_t number) const {
    if (!ring_.await_room(ex, number, ex.everyone())) {
      return false;
    }
    const Plan& plan = a_.plan;
    const RowChunk chunk = chunks_[number];
    const int tokens = chunk.tokens_below(plan.tokens);
    std::byte* slot = ring_.slot(ex, ex.rank(), number);
    for_lanes(ex, chunk.tokens * plan.top_k, [&](int i) {
      Label label{};
      label.expert = Choice::kNowhere;
      if (i < tokens * plan.top_k) {
        const int position = (chunk.first_token * plan.top_k) + i;
        const Choice choice = plan.choices[position];
        const bool crosses = choice.turn != Choice::kNoTurn && choice.rank != ex.rank();
        ex.peer_bytes_sent += crosses ? chunk.bytes : 0;
        if (labelled_ && choice.expert != Choice::kNowhere) {
          label = label_for(choice, position);
        }
      }
      if (labelled_) {
        chunks_.notes_in<Label>(slot)[i] = label;
      }
    });
    if (tokens > 0) {
      ex.copy(slot, a_.tokens + (chunk.first_token * a_.row_bytes) + chunk.column,
              tokens * chunk.bytes, Target::kWindow);
    }
    ring_.publish(ex, number, ex.everyone());
    return true;
  }

  [[nodiscard]] CROSSDOCK_SHARED Label label_for(const Choice& choice, int position) const {
    const int block = position / a_.plan.top_k / prefixes_.block_tokens;
    const uint32_t* before = prefixes_.before_block + (block * a_.plan.keys());
    return {.expert = choice.expert,
            .ordinal = choice.ordinal,
            .siblings = choice.siblings,
            .weight = a_.token_weights != nullptr ? a_.token_weights[position] : 0,
            .place = choice.place + before[choice.expert],
            .entry = choice.entry + before[a_.plan.placement.experts + choice.rank]};
  }

  template <bool kScaled, class Executor>
  CROSSDOCK_SHARED bool pull(Executor& ex, uint32_t number, int owner) const {
    const RowChunk chunk = chunks_[number];
    std::byte* slot = ring_.slot(ex, owner, number);
    Batch& batch = ex.batch();
    for_lanes(ex, chunk.tokens, [&](int token) {
      batch.row[token] = chunks_.row_in(slot, token);
      if (labelled_) {
        batch.count[token] = 0;
      }
    });
    if (!labelled_) {
      recall_rows(ex, a_.plan, owner, chunk.first_token, chunk.tokens, a_.rows + chunk.column,
                  a_.row_bytes);
    }
    if (!ring_.await_chunk(ex, number, {owner, 1})) {
      return false;
    }
    if (!kScaled && labelled_) {
      learn_rows(ex, chunk, owner, chunks_.notes_in<Label>(slot));
    }

    const Shape shape{chunk.tokens, a_.plan.top_k, chunk.bytes};
    if constexpr (!kScaled) {
      ex.fan_out(shape);
    } else {
      Scaling scaling = a_.scaling;
      scaling.partners += chunk.column;
      scaling.dots += scaling.dots != nullptr ? uint64_t{chunk.piece} * a_.plan.rows : 0;
      ex.scale_and_dot(shape, scaling);
    }
    ring_.release(ex, number, pipeline_.chunks(), {owner, 1});
    return true;
  }

  // Like recall_rows, from labels, which it also records in the plan.
  template <class Executor>
  CROSSDOCK_SHARED void learn_rows(Executor& ex, const RowChunk& chunk, int owner,
                                   const Label* labels) const {
    const Plan& plan = a_.plan;
    const int first_expert = plan.placement.first(ex.rank());
    const int experts = plan.placement.count(ex.rank());
    const uint32_t* before = prefixes_.before_owner + (owner * (experts + 1));
    Visit* visits = plan.visits + (int64_t{chunk.first_token} * ex.ranks()) + owner;
    const bool records = chunk.piece == 0;
    Batch& batch = ex.batch();

    for_lanes(ex, chunk.tokens * plan.top_k, [&](int i) {
      const Label label = labels[i];
      const int expert = label.expert - first_expert;
      if (expert < 0 || expert >= experts) {
        return;
      }
      const int token = i / plan.top_k;
      const int link = (token * plan.top_k) + label.ordinal;
      const auto row = static_cast<int32_t>(before[expert] + label.place);
      const auto entry = static_cast<int32_t>(before[experts] + label.entry);
      batch.link[link] = a_.rows + (row * a_.row_bytes) + chunk.column;
      if (label.ordinal == 0) {
        batch.count[token] = label.siblings;
      }
      if (records) {
        plan.entries[entry] = row;
        if (a_.row_weights != nullptr) {
          a_.row_weights[row] = label.weight;
        }
        if (label.ordinal == 0) {
          visits[token * ex.ranks()] = {entry, label.siblings};
        }
      }
    });
    ex.sync();
    for_lanes(ex, records ? chunk.tokens : 0, [&](int token) {
      if (batch.count[token] == 0) {
        visits[token * ex.ranks()] = {};
      }
    });
  }

  Arguments a_;
  bool labelled_;
  Prefixes prefixes_;
  RowChunks chunks_;
  Ring ring_{};
  Pipeline<2> pipeline_;
};

// The backward of a weighted combine. As a job of its own, its registers do not slow Dispatch's kernel.
struct ScaledDispatch : Dispatch {
  using Dispatch::Dispatch;

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    return Dispatch::run</*kScaled=*/true>(ex, ticket);
  }
};

}  // namespace crossdock
