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

  Dispatch(const Geometry& geometry, const Arguments& arguments, uint32_t ring_factor = 1)
      : a_(arguments),
        labelled_(arguments.prefixes != nullptr),
        prefixes_(labelled_ ? *arguments.prefixes : Prefixes{}),
        chunks_(chunks_for(geometry, a_.plan, a_.row_bytes)),
        aligned_(chunks_.aligned_with(a_.rows, a_.scaling.partners)) {
    const uint32_t slot = chunks_.slot_bytes();
    const Flight flight = geometry.flight(geometry.ring.times(ring_factor), slot, 1, chunks_.count());
    ring_ = {geometry.layout.payload(), slot, flight.depth};
    pipeline_ = {chunks_.count(), flight.lag, {1, static_cast<uint32_t>(geometry.ranks())}};
  }

  static uint32_t dot_pieces(const Geometry& geometry, const Plan& plan, uint64_t row_bytes) {
    return chunks_for(geometry, plan, row_bytes).pieces();
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return pipeline_.tasks(); }

  template <bool kScaled = false, class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    const Task task = pipeline_[ticket];
    const RowChunk chunk = chunks_[task.chunk];
    const bool publishes = task.stage == 0;
    const int owner = ex.everyone().at(task.index, ex.ranks());
    const Turn turn =
        publishes ? ring_.write(task.chunk, ex.everyone())
                  : ring_.read(task.chunk, {owner, 1}, ring_.next_in_slot(task.chunk) < pipeline_.chunks());
    std::byte* slot = ring_.slot(ex, owner, turn);
    if (!publishes) {
      prepare_pull(ex, chunk, owner, slot);
    }
    if (!turn.begin(ex)) {
      return false;
    }
    if (publishes) {
      publish(ex, chunk, slot);
    } else {
      pull<kScaled>(ex, chunk, owner, slot);
    }
    turn.end(ex);
    return true;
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
    return {geometry, geometry.ring, plan, row_bytes, sizeof(Label), 1};
  }

  template <class Executor>
  CROSSDOCK_SHARED void publish(Executor& ex, const RowChunk& chunk, std::byte* slot) const {
    const Plan& plan = a_.plan;
    const int tokens = chunk.tokens_below(plan.tokens);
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
      ex.copy(slot, a_.tokens + (chunk.first_token * a_.row_bytes) + chunk.column, tokens * chunk.bytes,
              {Place::kTensor, Place::kRing});
    }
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
  template <class Executor>
  CROSSDOCK_SHARED void prepare_pull(Executor& ex, const RowChunk& chunk, int owner, std::byte* slot) const {
    Batch& batch = ex.batch();
    auto list = [&](int token, int count) {
      batch.row[token] = chunks_.row_in(slot, token);
      batch.count[token] = count;
    };
    if (labelled_) {
      for_lanes(ex, chunk.tokens, [&](int token) { list(token, 0); });
    } else {
      recall_rows(ex, a_.plan, owner, chunk.first_token, chunk.tokens, a_.rows + chunk.column, a_.row_bytes,
                  list);
    }
  }

  template <bool kScaled, class Executor>
  CROSSDOCK_SHARED void pull(Executor& ex, const RowChunk& chunk, int owner, std::byte* slot) const {
    if (!kScaled && labelled_) {
      learn_rows(ex, chunk, owner, chunks_.notes_in<Label>(slot));
    }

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
      const int token = i / plan.per_token;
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
  bool aligned_;
  Ring ring_;
  Pipeline<2> pipeline_;
};

// The backward of a weighted combine. As a job of its own, its registers do not slow Dispatch's kernel.
struct ScaledDispatch : Dispatch {
  // A reader that scales keeps its slot several times as long.
  ScaledDispatch(const Geometry& geometry, const Arguments& arguments) : Dispatch(geometry, arguments, 3) {}

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    return Dispatch::run</*kScaled=*/true>(ex, ticket);
  }
};

}  // namespace crossdock
