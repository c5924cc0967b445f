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
    float* row_weights = nullptr;          // [rows], or by rank [rows][top_k]
    Ids row_ids{};  // by rank: local ids, with -1 and no weight for other ranks' experts

    // For a ScaledDispatch. Its dots are [dot_pieces()][rows], to be summed over pieces.
    Scaling scaling{};

    // For an open plan. With a quantizer, `row_bytes` is that of the rows, and a token is wider.
    Scales scales{};
  };

  static uint32_t dot_pieces(const Geometry& geometry, const Plan& plan, uint64_t row_bytes) {
    return chunks_for(geometry, plan, row_bytes).pieces();
  }

  template <class Use>
  CROSSDOCK_SHARED void for_each_result(const Context& /*context*/, Use use) const {
    const uint64_t floats = a_.plan.rows * sizeof(float);
    use(Span{a_.rows, a_.plan.rows * a_.row_bytes});
    if (a_.row_weights != nullptr) {
      use(Span{reinterpret_cast<std::byte*>(a_.row_weights), floats * (lists_slots() ? a_.plan.top_k : 1)});
    }
    if (lists_slots()) {
      use(a_.row_ids.span(0, int64_t{a_.plan.rows} * a_.plan.top_k));
    }
    if (a_.scaling.dots != nullptr) {
      use(Span{reinterpret_cast<std::byte*>(a_.scaling.dots), floats * chunks_.pieces()});
    }
    use(Span{a_.scales.of_rows, a_.scales.all_bytes});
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
        chunks_(chunks_for(geometry, a_.plan, a_.row_bytes, a_.scales.per_line)),
        aligned_(chunks_.aligned_with(a_.rows, a_.scaling.partners)) {}

  [[nodiscard]] constexpr bool lists_slots() const { return labelled_ && a_.plan.ledger.by_rank; }

  static RowChunks chunks_for(const Geometry& geometry, const Plan& plan, uint64_t row_bytes,
                              uint32_t scales_per_line = 0) {
    const uint32_t lanes = geometry.atlas != nullptr ? geometry.atlas->most_lanes() : 1;
    return {
        geometry, geometry.ring, plan, row_bytes, sizeof(Label), lanes, {.scales_per_line = scales_per_line}};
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

  // Puts this rank's first `tokens` of the chunk in a slot, with `copy(to, from, bytes)`.
  template <bool kOpen, class Executor, class RowOf, class ScalesOf, class Copy>
  CROSSDOCK_SHARED void load_tokens(Executor& ex, const RowChunk& chunk, int tokens, RowOf row_of,
                                    ScalesOf scales_of, Copy copy) const {
    const Scales& scales = a_.scales;
    const bool quantizes = kOpen && scales.quantizer.is_on();
    if (kOpen && !quantizes && scales.bytes > 0) {
      move_scales(
          ex, chunk, tokens,
          [&](int token, uint32_t first) {
            return scales.of_tokens + (uint64_t{scales.bytes} * (chunk.first_token + token)) + first;
          },
          [&](int token, uint32_t /*first*/, uint32_t byte, auto unit) {
            *reinterpret_cast<decltype(unit)*>(scales_of(token) + byte) = unit;
          });
    }
    const int at_once = !kOpen || (!quantizes && row_of(1) - row_of(0) == chunk.bytes) ? tokens : 1;
    CROSSDOCK_NO_UNROLL
    for (int token = 0; token < tokens; token += at_once) {
      const uint64_t at = ((chunk.first_token + token) * a_.row_bytes) + chunk.column;
      if (quantizes) {
        ex.quantize(row_of(token), scales_of(token), a_.tokens + (at * scales.quantizer.input_bytes()),
                    chunk.bytes, scales.quantizer);
      } else {
        copy(row_of(token), a_.tokens + at, at_once * chunk.bytes);
      }
    }
  }

  // A chunk has some of each token's scales, from its byte `first` on. This calls `store(token, first, byte,
  // unit)` with what is at `source(token, first) + byte`, unless that source is null.
  template <class Executor, class Source, class Store>
  CROSSDOCK_SHARED void move_scales(Executor& ex, const RowChunk& chunk, int tokens, Source source,
                                    Store store) const {
    const Divisor& pitch = chunks_.scales_pitch();
    const uint32_t first = chunk.piece * pitch.value();
    const uint32_t bytes = clipped(first, pitch.value(), a_.scales.bytes);
    a_.scales.with_unit([&](auto zero) {
      using Unit = decltype(zero);
      constexpr int kSize = sizeof(Unit);
      auto byte_of = [&](int i) { return static_cast<uint32_t>(i * kSize % pitch); };
      for_lanes_loading(
          ex, static_cast<int>(tokens * pitch.value() / kSize),
          [&](int i) {
            const std::byte* from = byte_of(i) < bytes ? source(i * kSize / pitch, first) : nullptr;
            return from != nullptr ? *reinterpret_cast<const Unit*>(from + byte_of(i)) : zero;
          },
          [&](int i, Unit unit) {
            if (byte_of(i) < bytes) {
              store(i * kSize / pitch, first, byte_of(i), unit);
            }
          });
    });
  }

  // What a reader can do before the chunk has arrived.
  template <bool kOpen, class Executor, class RowOf>
  CROSSDOCK_SHARED void prepare_pull(Executor& ex, const RowChunk& chunk, int owner, RowOf row_of) const {
    Batch& batch = ex.batch();
    auto list = [&](int token, int count) {
      batch.row[token] = row_of(token);
      batch.count[token] = count;
    };
    if (labelled_) {
      for_lanes(ex, chunk.tokens, [&](int token) { list(token, 0); });
    } else {
      recall_rows<kOpen>(ex, a_.plan, owner, chunk.first_token, chunk.tokens, a_.rows + chunk.column,
                         a_.row_bytes, list);
    }
  }

  // Like recall_rows, from labels, which it also records in the plan.
  template <bool kFar, bool kOpen, class Executor, class LabelAt>
  CROSSDOCK_SHARED void learn_rows(Executor& ex, const RowChunk& chunk, int owner, LabelAt label_at) const {
    const Plan& plan = a_.plan;
    const int first_expert = plan.placement.first(ex.rank());
    const int experts = plan.placement.count(ex.rank());
    const uint32_t* before = prefixes_.before_owner + (owner * (experts + 1));
    Visit* visits = plan.visits + (int64_t{chunk.first_token} * ex.ranks()) + owner;
    const bool records = chunk.piece == 0;
    const bool by_rank = kOpen && plan.ledger.by_rank;
    const int visited = kOpen ? chunk.tokens_below(plan.ledger.visited_tokens) : chunk.tokens;
    Batch& batch = ex.batch();

    for_lanes(ex, chunk.tokens * plan.top_k, [&](int i) {
      const Label label = label_at(i);
      const int expert = label.expert - first_expert;
      if (expert < 0 || expert >= experts || (kOpen && label.siblings == 0)) {
        return;
      }
      const int token = i / plan.per_token;
      const int link = (token * plan.top_k) + label.ordinal;
      const auto entry = static_cast<int32_t>(before[experts] + label.entry);
      const auto row = by_rank ? entry : static_cast<int32_t>(before[expert] + label.place);
      // These came over the network.
      if (kFar && (greater<uint32_t>(row, entry) >= static_cast<uint32_t>(plan.rows) ||
                   label.ordinal >= label.siblings || label.siblings > plan.top_k)) {
        return;
      }
      batch.link[link] = a_.rows + (row * a_.row_bytes) + chunk.column;
      if constexpr (kOpen) {
        batch.index[link] = row;
      }
      if (label.ordinal == 0) {
        batch.count[token] = label.siblings;
      }
      if (records) {
        plan.entries[entry] = row;
        if constexpr (kOpen) {
          plan.ledger.entry_tokens[entry] = chunk.first_token + token;
        }
        if constexpr (kFar || kOpen) {
          plan.slots[row] = static_cast<uint8_t>(i % plan.per_token);
        }
        if (a_.row_weights != nullptr && !by_rank) {
          a_.row_weights[row] = label.weight;
        }
        if (label.ordinal == 0 && (!kOpen || token < visited)) {
          visits[token * ex.ranks()] = {entry, label.siblings};
        }
      }
    });
    ex.sync();
    for_lanes(ex, records ? visited : 0, [&](int token) {
      if (batch.count[token] == 0) {
        visits[token * ex.ranks()] = {};
      }
    });
    if (by_rank && records) {
      list_slots(ex, chunk.tokens, label_at);
    }
  }

  // Gives each of the batch's rows the ids and weights of all its token's slots.
  template <class Executor, class LabelAt>
  CROSSDOCK_SHARED void list_slots(Executor& ex, int tokens, LabelAt label_at) const {
    const Plan& plan = a_.plan;
    for_lanes(ex, tokens * plan.top_k, [&](int i) {
      const int slot = i % plan.per_token;
      if (ex.batch().count[i / plan.per_token] == 0) {
        return;
      }
      const Label label = label_at(i);
      const int expert = label.expert - plan.placement.first(ex.rank());
      const bool is_here = expert >= 0 && expert < plan.placement.count(ex.rank());
      const int64_t at = (int64_t{ex.batch().index[i - slot]} * plan.top_k) + slot;
      a_.row_ids.set(at, is_here ? expert : -1);
      if (a_.row_weights != nullptr) {
        a_.row_weights[at] = is_here ? label.weight : 0;
      }
    });
  }

  // Moves the batch's rows.
  template <bool kScaled, bool kOpen, class Executor, class ScalesOf>
  CROSSDOCK_SHARED void spread(Executor& ex, const RowChunk& chunk, ScalesOf scales_of) const {
    if (kOpen && !kScaled && a_.scales.bytes > 0) {
      spread_scales(ex, chunk, scales_of);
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

  template <class Executor, class ScalesOf>
  CROSSDOCK_SHARED void spread_scales(Executor& ex, const RowChunk& chunk, ScalesOf scales_of) const {
    const Batch& batch = ex.batch();
    move_scales(
        ex, chunk, chunk.tokens,
        [&](int token, uint32_t /*first*/) { return batch.count[token] > 0 ? scales_of(token) : nullptr; },
        [&](int token, uint32_t first, uint32_t byte, auto unit) {
          const int first_link = token * a_.plan.top_k;
          CROSSDOCK_NO_UNROLL
          for (int link = first_link; link < first_link + batch.count[token]; ++link) {
            const int row = batch.index[link];
            if (!a_.scales.by_slot || a_.plan.slots[row] == (first + byte) / Scales::kWord) {
              *reinterpret_cast<decltype(unit)*>(a_.scales.at(row, first + byte)) = unit;
            }
          }
        });
  }

  // An open pass zeroes each expert's padding, in all of its results. By rank there is none, but rows that
  // are not in use must name no expert.
  [[nodiscard]] constexpr uint32_t chores(int rank, bool refused) const {
    if (lists_slots()) {
      return a_.plan.ledger.has_capacity ? ceil_div(a_.plan.rows, kRowsPerChore) : 0;
    }
    return a_.plan.ledger.has_gaps && !refused ? a_.plan.placement.count(rank) : 0;
  }

  template <class Executor>
  CROSSDOCK_SHARED void do_chore(Executor& ex, uint32_t chore, bool refused) const {
    lists_slots() ? blank_spare_rows(ex, chore, refused) : zero_gap(ex, chore);
  }

  template <class Executor>
  CROSSDOCK_SHARED void blank_spare_rows(Executor& ex, int64_t chore, bool refused) const {
    const Plan& plan = a_.plan;
    const int64_t first =
        greater(chore * kRowsPerChore, refused ? 0 : plan.ledger.summary->rows) * plan.top_k;
    const int64_t slots = (lesser<int64_t>((chore + 1) * kRowsPerChore, plan.rows) * plan.top_k) - first;
    if (slots <= 0) {
      return;
    }
    ex.fill(a_.row_ids.span(first, slots), std::byte{0xff});
    if (a_.row_weights != nullptr) {
      ex.fill({reinterpret_cast<std::byte*>(a_.row_weights + first), slots * sizeof(float)}, std::byte{0});
    }
  }

  template <class Executor>
  CROSSDOCK_SHARED void zero_gap(Executor& ex, uint32_t expert) const {
    const Gap gap = a_.plan.ledger.gaps[expert];
    if (gap.rows == 0) {
      return;
    }
    ex.fill({a_.rows + (gap.first * a_.row_bytes), gap.rows * a_.row_bytes}, std::byte{0});
    for_lanes(ex, gap.rows, [&](int i) {
      const int row = gap.first + i;
      if (a_.row_weights != nullptr) {
        a_.row_weights[row] = 0;
      }
      for (uint64_t piece = 0; a_.scaling.dots != nullptr && piece < chunks_.pieces(); ++piece) {
        a_.scaling.dots[(piece * a_.plan.rows) + row] = 0;
      }
      a_.scales.with_unit([&](auto zero) {
        for (uint32_t byte = 0; byte < a_.scales.bytes; byte += sizeof zero) {
          *reinterpret_cast<decltype(zero)*>(a_.scales.at(row, byte)) = zero;
        }
      });
    });
  }

  static constexpr int kRowsPerChore = 256;

  Arguments a_;
  bool labelled_;
  Prefixes prefixes_;
  RowChunks chunks_;
  bool aligned_;
};

}  // namespace crossdock
