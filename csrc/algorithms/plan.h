// A routing plan: what dispatch works out once, and combine and both backward passes replay.
#pragma once

#include "algorithms/executor.h"

namespace crossdock {

// Experts in consecutive blocks. The first `experts % ranks` ranks hold one more.
struct Placement {
  int experts;
  int ranks;

  [[nodiscard]] constexpr int first(int rank) const {
    return (rank * (experts / ranks)) + lesser(rank, experts % ranks);
  }
  [[nodiscard]] constexpr int count(int rank) const { return first(rank + 1) - first(rank); }
  [[nodiscard]] constexpr int rank_of(int expert) const {
    const int each = experts / ranks;
    const int larger = experts % ranks;
    return expert < larger * (each + 1) ? expert / (each + 1) : (expert - larger) / each;
  }
};

// One top-k slot of one token, at the token's owner. Its siblings are the token's slots that go to
// the same rank, itself included.
struct alignas(16) Choice {
  static constexpr int16_t kNowhere = -1;
  static constexpr int8_t kNoTurn = -1;

  int16_t expert;  // or kNowhere
  int16_t rank;
  uint8_t ordinal;  // among its siblings
  uint8_t siblings;
  int8_t turn;    // the last sibling says when its rank's partial is added
  uint8_t turns;  // ranks that the token goes to
  // Counted from the start of a block of tokens:
  uint32_t place;  // among the owner's slots for this expert
  uint32_t entry;  // among the owner's slots for this rank
};

// One token of one owner, at an expert's rank: which entries hold the rows that it became.
struct alignas(8) Visit {
  int32_t first;
  int32_t count;
};

struct Plan {
  Placement placement;
  int top_k;
  int tokens;
  Choice* choices;  // [tokens][top_k]

  // Known once the ranks have exchanged their counts.
  int most_tokens;
  int rows;
  Visit* visits;     // [most_tokens][ranks]
  int32_t* entries;  // [rows]: row numbers, by owner, then token, then top-k slot

  // The indices that Route counts by: one per expert, then one per rank.
  [[nodiscard]] constexpr int keys() const { return placement.experts + placement.ranks; }
};

// The prefix sums that turn a Choice into a row and an entry. Only the first dispatch needs them.
struct Prefixes {
  int block_tokens;
  int blocks;
  uint32_t* before_block;  // [blocks][keys]: this rank's slots in earlier blocks
  uint32_t* before_owner;  // [ranks][local experts + 1]: each expert's first row, then the first entry

  static constexpr Prefixes shaped_for(const Plan& plan, int executors) {
    const int unit = Batch::kLinks / plan.top_k;
    const int most_blocks = lesser(executors, 64);
    const int block_tokens = round_up(greater(ceil_div(plan.tokens, most_blocks), 1), unit);
    return {block_tokens, ceil_div(plan.tokens, block_tokens), nullptr, nullptr};
  }
};

// Fills the batch's links, counts and indices with the rows that some of `owner`'s tokens became.
template <class Executor>
CROSSDOCK_SHARED void recall_rows(Executor& ex, const Plan& plan, int owner, int first_token,
                                  int tokens, std::byte* rows, uint64_t row_bytes) {
  Batch& batch = ex.batch();
  for_lanes(ex, tokens * plan.top_k, [&](int link) {
    const int token = link / plan.top_k;
    const int ordinal = link % plan.top_k;
    const Visit visit = plan.visits[(int64_t{first_token + token} * ex.ranks()) + owner];
    if (ordinal == 0) {
      batch.count[token] = visit.count;
    }
    if (ordinal < visit.count) {
      const int32_t row = plan.entries[visit.first + ordinal];
      batch.index[link] = row;
      batch.link[link] = rows + (row * row_bytes);
    }
  });
}

}  // namespace crossdock
