// A routing plan: what dispatch works out once, and combine and both backward passes replay.
#pragma once

#include "algorithms/executor.h"
#include "core/divisor.h"

namespace crossdock {

// Experts in consecutive blocks. The first `experts % ranks` ranks hold one more.
struct Placement {
  int experts;
  int ranks;
  int each = experts / ranks;
  int larger = experts % ranks;

  [[nodiscard]] constexpr int first(int rank) const { return (rank * each) + lesser(rank, larger); }
  [[nodiscard]] constexpr int count(int rank) const { return each + (rank < larger ? 1 : 0); }
  [[nodiscard]] constexpr int rank_of(int expert) const {
    return expert < larger * (each + 1) ? expert / (each + 1) : (expert - larger) / each;
  }
};

// [rows][top_k] of int32, or of int64 if `wide`.
struct Ids {
  void* data;
  bool wide;

  [[nodiscard]] CROSSDOCK_SHARED int64_t get(int64_t position) const {
    return wide ? static_cast<const int64_t*>(data)[position] : static_cast<const int32_t*>(data)[position];
  }

  CROSSDOCK_SHARED void set(int64_t position, int32_t id) const {
    if (wide) {
      static_cast<int64_t*>(data)[position] = id;
    } else {
      static_cast<int32_t*>(data)[position] = id;
    }
  }

  [[nodiscard]] CROSSDOCK_SHARED Span span(int64_t first, int64_t count) const {
    const uint64_t size = wide ? sizeof(int64_t) : sizeof(int32_t);
    return {static_cast<std::byte*>(data) + (first * size), count * size};
  }
};

// One top-k slot of one token, at the token's owner. Its siblings are the token's slots that go to
// the same rank, itself included.
struct alignas(16) Choice {
  static constexpr int16_t kNowhere = -1;
  static constexpr int8_t kNoTurn = -1;

  int16_t expert;   // or kNowhere
  int16_t rank;     // kNowhere if the slot makes no row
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

// Rows after an expert's last, which are zeroed.
struct Gap {
  int32_t first;
  int32_t rows;
};

// What an open plan has besides. Its host need not know how many tokens the other ranks have.
struct Ledger {
  // With a capacity, chunks are cut as for a batch of at least this size, and so alike on all ranks.
  static constexpr int kLargeBatch = 16384;

  RouteSummary* summary = nullptr;    // null: the plan is not open
  uint32_t* first_entries = nullptr;  // [ranks + 1]: each owner's
  Gap* gaps = nullptr;                // [local experts]
  int32_t* entry_tokens = nullptr;    // [rows]: in which later tokens than have visits are searched for
  int visited_tokens = 0;
  bool has_gaps = false;
  bool has_capacity = false;
  // A token makes one row on a rank, for the last slot that goes there. Rows are then in the entries' order.
  bool by_rank = false;
};

struct Plan {
  Placement placement;
  int top_k;
  int tokens;
  Divisor per_token{static_cast<uint32_t>(top_k)};
  Choice* choices = nullptr;  // [tokens][top_k]

  // Known once the ranks have exchanged their counts. With a capacity: a large batch, and the room there is.
  int most_tokens = 0;
  int rows = 0;
  Visit* visits = nullptr;     // [most_tokens][ranks]
  int32_t* entries = nullptr;  // [rows]: row numbers, by owner, then token, then top-k slot
  uint8_t* slots = nullptr;    // [rows]: each row's top-k slot; only across hosts, or with a ledger
  Ledger ledger{};

  [[nodiscard]] constexpr bool is_open() const { return ledger.summary != nullptr; }

  // The indices that Route counts by: one per expert, then one per rank.
  [[nodiscard]] constexpr int keys() const { return placement.experts + placement.ranks; }
};

// The prefix sums that turn a Choice into a row and an entry. Only the first dispatch needs them.
struct Prefixes {
  Divisor block_tokens;
  int blocks;
  uint32_t* before_block;  // [blocks][keys]: this rank's slots in earlier blocks
  uint32_t* before_owner;  // [ranks][local experts + 1]: each expert's first row, then the first entry

  static constexpr Prefixes shaped_for(const Plan& plan, int executors) {
    // A team counts this many slots in one round.
    constexpr int kLeastSlots = kMaxTopK;
    const int unit = kLeastSlots / plan.top_k;
    const int most_blocks = lesser(executors, 64);
    const int block_tokens = round_up(greater(ceil_div(plan.tokens, most_blocks), 1), unit);
    return {Divisor(block_tokens), ceil_div(plan.tokens, block_tokens), nullptr, nullptr};
  }
};

CROSSDOCK_SHARED_COLD inline Visit search_visit(const Ledger& ledger, int owner, int token) {
  auto first_from = [&](int wanted) {
    uint32_t low = ledger.first_entries[owner];
    for (uint32_t high = ledger.first_entries[owner + 1]; low < high;) {
      const uint32_t middle = low + ((high - low) / 2);
      if (ledger.entry_tokens[middle] < wanted) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return static_cast<int32_t>(low);
  };
  const int32_t first = first_from(token);
  return {first, first_from(token + 1) - first};
}

// Makes the batch's links the rows that some of `owner`'s tokens became, and calls `found(token, count)`
// on one lane for each token.
template <bool kOpen, class Executor, class Found>
CROSSDOCK_SHARED void recall_rows(Executor& ex, const Plan& plan, int owner, int first_token, int tokens,
                                  std::byte* rows, uint64_t row_bytes, Found found) {
  Batch& batch = ex.batch();
  for_lanes(ex, tokens * plan.top_k, [&](int link) {
    const int token = link / plan.per_token;
    const int ordinal = link % plan.per_token;
    const Visit visit = kOpen && first_token + token >= plan.ledger.visited_tokens
                            ? search_visit(plan.ledger, owner, first_token + token)
                            : plan.visits[(int64_t{first_token + token} * ex.ranks()) + owner];
    const uint32_t row = ordinal < visit.count ? plan.entries[visit.first + ordinal] : 0;
    batch.index[link] = static_cast<int32_t>(row);
    batch.link[link] = rows + (row * row_bytes);
    if (ordinal == 0) {
      found(token, visit.count);
    }
  });
}

}  // namespace crossdock
