#pragma once

#include "algorithms/row_chunks.h"

namespace crossdock {

// Tokens to rows, whichever way they travel: dispatch, and the backward of combine.
//
// The first time, labels travel with the tokens, and readers complete their plan from them.
class Spreading {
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

  static uint32_t dot_pieces(const Geometry& geometry, const Plan& plan, uint64_t row_bytes) {
    return chunks_for(geometry, plan, row_bytes).pieces();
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

 protected:
  // A Choice as it travels, counted from the owner's first token.
  struct alignas(16) Label {
    int16_t expert;
    uint8_t ordinal;
    uint8_t siblings;
    float weight;
    uint32_t place;
    uint32_t entry;

    static constexpr Label nowhere() { return {Choice::kNowhere, 0, 0, 0, 0, 0}; }
  };

  Spreading(const Geometry& geometry, const Arguments& arguments)
      : a_(arguments),
        labelled_(arguments.prefixes != nullptr),
        prefixes_(labelled_ ? *arguments.prefixes : Prefixes{}),
        chunks_(chunks_for(geometry, a_.plan, a_.row_bytes)),
        aligned_(chunks_.aligned_with(a_.rows, a_.scaling.partners)) {}

  static RowChunks chunks_for(const Geometry& geometry, const Plan& plan, uint64_t row_bytes) {
    const uint32_t lanes = geometry.atlas != nullptr ? geometry.atlas->most_lanes() : 1;
    return {geometry, geometry.ring, plan, row_bytes, sizeof(Label), lanes};
  }

  [[nodiscard]] CROSSDOCK_SHARED Label label_for(const Choice& choice, int position) const {
    const int block = position / a_.plan.per_token / prefixes_.block_tokens;
    const uint32_t* before = prefixes_.before_block + (block * a_.plan.keys());
    return {.expert = choice.expert,
            .ordinal = choice.ordinal,
            .siblings = choice.siblings,
            .weight = a_.token_weights != nullptr ? a_.token_weights[position] : 0,
            .place = choice.place + before[choice.expert],
            .entry = choice.entry + before[a_.plan.placement.experts + choice.rank]};
  }

  // What a reader can do before the chunk has arrived.
  template <class Executor, class RowOf>
  CROSSDOCK_SHARED void prepare_pull(Executor& ex, const RowChunk& chunk, int owner, RowOf row_of) const {
    Batch& batch = ex.batch();
    auto list = [&](int token, int count) {
      batch.row[token] = row_of(token);
      batch.count[token] = count;
    };
    if (labelled_) {
      for_lanes(ex, chunk.tokens, [&](int token) { list(token, 0); });
    } else {
      recall_rows(ex, a_.plan, owner, chunk.first_token, chunk.tokens, a_.rows + chunk.column, a_.row_bytes,
                  list);
    }
  }

  // Like recall_rows, from labels, which it also records in the plan.
  template <bool kFar, class Executor, class LabelAt>
  CROSSDOCK_SHARED void learn_rows(Executor& ex, const RowChunk& chunk, int owner, LabelAt label_at) const {
    const Plan& plan = a_.plan;
    const int first_expert = plan.placement.first(ex.rank());
    const int experts = plan.placement.count(ex.rank());
    const uint32_t* before = prefixes_.before_owner + (owner * (experts + 1));
    Visit* visits = plan.visits + (int64_t{chunk.first_token} * ex.ranks()) + owner;
    const bool records = chunk.piece == 0;
    Batch& batch = ex.batch();

    for_lanes(ex, chunk.tokens * plan.top_k, [&](int i) {
      const Label label = label_at(i);
      const int expert = label.expert - first_expert;
      if (expert < 0 || expert >= experts) {
        return;
      }
      const int token = i / plan.per_token;
      const int link = (token * plan.top_k) + label.ordinal;
      const auto row = static_cast<int32_t>(before[expert] + label.place);
      const auto entry = static_cast<int32_t>(before[experts] + label.entry);
      // These came over the network.
      if (kFar && (greater<uint32_t>(row, entry) >= static_cast<uint32_t>(plan.rows) ||
                   label.ordinal >= label.siblings || label.siblings > plan.top_k)) {
        return;
      }
      batch.link[link] = a_.rows + (row * a_.row_bytes) + chunk.column;
      if (label.ordinal == 0) {
        batch.count[token] = label.siblings;
      }
      if (records) {
        plan.entries[entry] = row;
        if constexpr (kFar) {
          plan.slots[row] = static_cast<uint8_t>(i % plan.per_token);
        }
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

  // Moves the batch's rows.
  template <bool kScaled, class Executor>
  CROSSDOCK_SHARED void spread(Executor& ex, const RowChunk& chunk) const {
    const Shape shape{chunk.tokens, a_.plan.top_k, chunk.bytes, aligned_};
    if constexpr (!kScaled) {
      ex.fan_out(shape);
    } else {
      Scaling scaling = a_.scaling;
      scaling.partners += chunk.column;
      scaling.dots += scaling.dots != nullptr ? uint64_t{chunk.piece} * a_.plan.rows : 0;
      ex.scale_and_dot(shape, scaling);
    }
  }

  Arguments a_;
  bool labelled_;
  Prefixes prefixes_;
  RowChunks chunks_;
  bool aligned_;
};

}  // namespace crossdock
