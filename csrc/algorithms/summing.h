#pragma once

#include "algorithms/row_chunks.h"

namespace crossdock {

// Rows to tokens, whichever way they travel: combine, and the backward of dispatch.
class Summing {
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

    // For an open plan: what each token's sum starts from. Each is like `tokens`.
    int bias_count = 0;
    std::array<const std::byte*, 2> biases{};
  };

  template <class Use>
  CROSSDOCK_SHARED void for_each_result(const Context& /*context*/, Use use) const {
    use(Span{a_.tokens, a_.plan.tokens * a_.row_bytes});
    if (a_.returns_values) {
      use(Span{reinterpret_cast<std::byte*>(a_.slot_values), sizeof(float) * a_.plan.tokens * a_.plan.top_k});
    }
  }

 protected:
  Summing(const Geometry& geometry, Allowance allowance, const Arguments& arguments, uint32_t lanes)
      : a_(arguments),
        chunks_(geometry, allowance, a_.plan, a_.row_bytes, sizeof(float), lanes, {.links = a_.bias_count}),
        aligned_(chunks_.aligned_with(a_.rows, a_.tokens) &&
                 chunks_.aligned_with(a_.biases[0], a_.biases[1])) {}

  // Makes the batch a partial for each of `owner`'s tokens that came here, at `partial_of(token)`.
  template <bool kOpen, class Executor, class PartialOf>
  CROSSDOCK_SHARED void list_rows(Executor& ex, const RowChunk& chunk, int owner,
                                  PartialOf partial_of) const {
    recall_rows<kOpen>(ex, a_.plan, owner, chunk.first_token, chunk.tokens,
                       const_cast<std::byte*>(a_.rows) + chunk.column, a_.row_bytes,
                       [&](int token, int count) {
                         ex.batch().row[token] = count > 0 ? partial_of(token) : nullptr;
                         ex.batch().count[token] = count;
                       });
  }

  // Starts the last sum of one of this rank's tokens, of which each has `fan` links.
  template <class Executor>
  CROSSDOCK_SHARED void list_token(Executor& ex, const RowChunk& chunk, int token, int fan) const {
    const uint64_t at = ((chunk.first_token + token) * a_.row_bytes) + chunk.column;
    ex.batch().row[token] = a_.tokens + at;
    for (int i = 0; i < fan - a_.plan.top_k; ++i) {
      ex.batch().link[(token * fan) + i] = const_cast<std::byte*>(a_.biases[i]) + at;
    }
  }

  // An open pass makes the results of a dispatch that was refused NaN.
  static constexpr uint32_t chores(int /*rank*/, bool refused) { return refused ? 1 : 0; }

  template <class Executor>
  CROSSDOCK_SHARED void do_chore(Executor& ex, uint32_t /*chore*/, bool /*refused*/) const {
    for_each_result(ex.context, [&](Span span) { ex.fill(span, std::byte{0xff}); });
  }

  Arguments a_;
  RowChunks chunks_;
  bool aligned_;
};

}  // namespace crossdock
