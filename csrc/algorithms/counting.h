#pragma once

#include "algorithms/plan.h"
#include "algorithms/wait.h"

namespace crossdock {

// The arithmetic of a route. Each rank numbers its top-k slots by expert and by rank, and tells every
// rank how many are coming. Prefix sums over those counts place every row.
class Counting {
 public:
  // Where each expert's rows go.
  struct Seating {
    Divisor align;       // each expert's rows are padded to a multiple of this
    int capacity = 0;    // with a ledger that has one
    bool apart = false;  // each expert has `capacity` rows of its own
  };

  struct Arguments {
    Plan plan;
    Prefixes prefixes;
    Ids ids;
    int32_t* offsets;  // [local experts]
    int32_t* counts;   // [local experts]
    Seating seating{};

    // With a user's placement, the plan's experts are seats. Id i has replicas[replicas[i]] up to
    // replicas[replicas[i + 1]], and tokens take turns at those.
    const int32_t* replicas = nullptr;
    int id_count = plan.placement.experts;
  };

  [[nodiscard]] constexpr const Arguments& arguments() const { return a_; }

  // The host waits for a route, and raises before anything uses a failed one.
  template <class Visit>
  CROSSDOCK_SHARED static void for_each_result(const Context& /*context*/, Visit /*visit*/) {}

 protected:
  explicit Counting(const Arguments& arguments)
      : a_(arguments), tally_words_(Tally::kCounts + a_.plan.placement.count(0)) {}

  [[nodiscard]] constexpr int blocks() const { return a_.prefixes.blocks; }
  [[nodiscard]] constexpr uint32_t tally_bytes() const {
    return sizeof(Tally) + (tally_words_.value() * sizeof(uint32_t));
  }

  // What one rank tells another. Its words are the number of tokens, the number of entries, and the count of
  // each of the reader's experts.
  struct Tally {
    static constexpr int kTokens = 0;
    static constexpr int kEntries = 1;
    static constexpr int kCounts = 2;
    static constexpr uint32_t kSpoiled = 1U << 31;  // in the number of tokens: there is a bad id

    int64_t bad_id;
    int32_t bad_position;

    CROSSDOCK_SHARED uint32_t* words() { return reinterpret_cast<uint32_t*>(this + 1); }
  };

  static constexpr uint32_t kDraftBytes = Batch::kLinks * sizeof(Choice);
  static_assert(kDraftBytes + ((kMaxExperts + kMaxRanks) * sizeof(uint32_t)) <= kScratchBytes);

  [[nodiscard]] CROSSDOCK_SHARED int16_t seat_for(int id, int position, int rank) const {
    if (a_.replicas != nullptr) {
      const auto turn = static_cast<uint32_t>((position / a_.plan.per_token) + rank);
      id = a_.replicas[a_.replicas[id] + (turn % (a_.replicas[id + 1] - a_.replicas[id]))];
    }
    return static_cast<int16_t>(id);
  }

  // Whether a later slot of the token has an expert of the same rank.
  [[nodiscard]] CROSSDOCK_SHARED bool is_named_again(int rank, int position) const {
    const int first = a_.plan.placement.first(rank);
    const int end = first + a_.plan.placement.count(rank);
    const int next_token = position - (position % a_.plan.per_token) + a_.plan.top_k;
    bool again = false;
    CROSSDOCK_NO_UNROLL
    for (int later = position + 1; later < next_token; ++later) {
      const int64_t id = a_.ids.get(later);
      again = again || (id >= first && id < end);
    }
    return again;
  }

  template <class Executor>
  CROSSDOCK_SHARED void count_block(Executor& ex, int block) const {
    const Plan& plan = a_.plan;
    auto* drafts = reinterpret_cast<Choice*>(ex.scratch());
    auto* counters = reinterpret_cast<uint32_t*>(ex.scratch() + kDraftBytes);
    for_lanes(ex, plan.keys(), [&](int key) { counters[key] = 0; });
    ex.sync();

    const auto block_tokens = static_cast<int>(a_.prefixes.block_tokens.value());
    const int first = block * block_tokens;
    const int tokens = lesser(block_tokens, plan.tokens - first);
    const int at_once = Batch::kLinks / plan.per_token;
    for (int done = 0; done < tokens; done += at_once) {
      const int position = (first + done) * plan.top_k;
      const int slots = lesser(at_once, tokens - done) * plan.top_k;
      draft(ex, position, slots, drafts, counters);
      relate_siblings(ex, slots, drafts, plan.choices + position);
    }

    uint32_t* totals = a_.prefixes.before_block + (block * plan.keys());
    for_lanes(ex, plan.keys(), [&](int key) { totals[key] = counters[key]; });
    ex.sync();
    if (ex.lane() == 0) {
      add_ordered(ex.context.progress->route_tasks_done, 1);
    }
  }

  template <class Executor>
  CROSSDOCK_SHARED void draft(Executor& ex, int position, int slots, Choice* drafts,
                              uint32_t* counters) const {
    const Placement& placement = a_.plan.placement;
    for (int done = 0; done < slots; done += ex.width()) {
      const int slot = done + ex.lane();
      const int64_t id = slot < slots ? a_.ids.get(position + slot) : Choice::kNowhere;
      const bool chosen = id >= 0 && id < a_.id_count;
      if (!chosen && id != Choice::kNowhere) {
        raise_to(ex.context.progress->first_bad_id, ~static_cast<uint32_t>(position + slot));
      }
      Choice choice{};
      choice.expert = chosen ? seat_for(static_cast<int>(id), position + slot, ex.rank()) : Choice::kNowhere;
      choice.rank = chosen ? static_cast<int16_t>(placement.rank_of(choice.expert)) : Choice::kNowhere;
      if (chosen && a_.plan.ledger.by_rank && is_named_again(choice.rank, position + slot)) {
        choice.rank = Choice::kNowhere;
      }
      choice.place = ex.count_in_order(choice.expert, counters);
      choice.entry = ex.count_in_order(choice.rank, counters + placement.experts);
      if (slot < slots) {
        drafts[slot] = choice;
      }
    }
    ex.sync();
  }

  template <class Executor>
  CROSSDOCK_SHARED void relate_siblings(Executor& ex, int slots, Choice* drafts, Choice* choices) const {
    const int top_k = a_.plan.top_k;
    for_lanes(ex, slots, [&](int slot) {
      const int first = slot - (slot % a_.plan.per_token);
      int ordinal = 0;
      int siblings = 0;
      for (int other = first; other < first + top_k; ++other) {
        const bool same = drafts[other].rank == drafts[slot].rank && drafts[slot].rank >= 0;
        ordinal += same && other < slot ? 1 : 0;
        siblings += same ? 1 : 0;
      }
      drafts[slot].ordinal = ordinal;
      drafts[slot].siblings = siblings;
    });
    ex.sync();
    for_lanes(ex, slots, [&](int slot) {
      const int first = slot - (slot % a_.plan.per_token);
      Choice choice = drafts[slot];
      choice.turn = Choice::kNoTurn;
      for (int other = first; other < first + top_k; ++other) {
        if (drafts[other].ordinal + 1 == drafts[other].siblings) {
          choice.turn = other == slot ? static_cast<int8_t>(choice.turns) : choice.turn;
          ++choice.turns;
        }
      }
      choices[slot] = choice;
    });
    ex.sync();
  }

  // Turns one key's counts per block into prefix sums, and returns their total.
  [[nodiscard]] CROSSDOCK_SHARED uint32_t scan_blocks(int key) const {
    constexpr int kInFlight = 16;
    uint32_t* column = a_.prefixes.before_block + key;
    const int pitch = a_.plan.keys();
    uint32_t total = 0;
    for (int first = 0; first < a_.prefixes.blocks; first += kInFlight) {
      std::array<uint32_t, kInFlight> counts;
      CROSSDOCK_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        counts[i] = first + i < a_.prefixes.blocks ? column[(first + i) * pitch] : 0;
      }
      CROSSDOCK_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i < a_.prefixes.blocks) {
          column[(first + i) * pitch] = total;
        }
        total += counts[i];
      }
    }
    return total;
  }

  template <class Executor>
  CROSSDOCK_SHARED bool await_blocks(Executor& ex) const {
    return await_all(ex, {ex.rank(), 1}, [&](int) {
      return load_flag(ex.context.progress->route_tasks_done) >= static_cast<uint32_t>(blocks());
    });
  }

  template <class Executor>
  CROSSDOCK_SHARED void fill_tally(Executor& ex, int peer, std::byte* slot) const {
    const Placement& placement = a_.plan.placement;
    const int experts = placement.count(peer);
    auto* tally = reinterpret_cast<Tally*>(slot);
    for_lanes(ex, placement.count(0) + 1, [&](int i) {
      const int key = i == 0 ? placement.experts + peer : placement.first(peer) + i - 1;
      tally->words()[Tally::kEntries + i] = i <= experts ? scan_blocks(key) : 0;
    });
    if (ex.lane() == ex.width() - 1) {
      const auto bad_position = static_cast<int32_t>(~load_word(ex.context.progress->first_bad_id));
      tally->words()[Tally::kTokens] = a_.plan.tokens | (bad_position >= 0 ? Tally::kSpoiled : 0);
      tally->bad_position = bad_position;
      tally->bad_id = bad_position >= 0 ? a_.ids.get(bad_position) : 0;
    }
  }

  // `slot_of(owner)` holds the tally that `owner` has sent.
  template <class Executor, class SlotOf>
  CROSSDOCK_SHARED void place(Executor& ex, SlotOf slot_of) const {
    auto tally_of = [&](int owner) { return reinterpret_cast<Tally*>(slot_of(owner)); };
    const int experts = a_.plan.placement.count(ex.rank());
    const auto pitch = static_cast<int>(tally_words_.value());
    auto* words = reinterpret_cast<uint32_t*>(ex.scratch());
    const uint32_t* table = words + Tally::kCounts;
    auto* lane_totals = reinterpret_cast<uint32_t*>(ex.batch().index.data());
    static_assert((kMaxExperts + (3 * kMaxRanks)) * sizeof(uint32_t) <= kScratchBytes);
    for_lanes_loading(
        ex, ex.ranks() * pitch, [&](int i) { return tally_of(i / tally_words_)->words()[i % tally_words_]; },
        [&](int i, uint32_t word) { words[i] = word; });
    ex.sync();

    // Each lane takes a run of experts.
    const int run = ceil_div(experts, ex.width());
    const int begin = lesser(ex.lane() * run, experts);
    const int end = lesser(begin + run, experts);
    uint32_t* lane_fullest = lane_totals + ex.width();
    uint32_t rows = 0;
    uint32_t fullest = 0;
    for (int expert = begin; expert < end; ++expert) {
      uint32_t count = 0;
      for (int owner = 0; owner < ex.ranks(); ++owner) {
        count += table[(owner * pitch) + expert];
      }
      rows += padded(count);
      fullest = greater(fullest, padded(count));
    }
    lane_totals[ex.lane()] = rows;
    lane_fullest[ex.lane()] = fullest;
    ex.sync();
    rows = 0;
    for (int lane = 0; begin < end && lane < ex.lane(); ++lane) {
      rows += lane_totals[lane];
    }
    for (int expert = begin; expert < end; ++expert) {
      rows =
          seat(*ex.context.status, expert,
               a_.seating.apart ? static_cast<uint32_t>(expert) * a_.seating.capacity : rows, table, experts);
    }
    if (ex.lane() == ex.width() - 1) {
      RouteSummary summary = summarise(ex.ranks(), words, experts);
      if (summary.bad_rank >= 0) {
        const Tally& tally = *tally_of(summary.bad_rank);
        summary.bad_token = tally.bad_position / a_.plan.per_token;
        summary.bad_slot = tally.bad_position % a_.plan.per_token;
        summary.bad_id = tally.bad_id;
      }
      publish(*ex.context.status, summary, a_.seating.apart ? lane_fullest : lane_totals,
              lesser(experts, ex.width()));
    }
  }

 private:
  [[nodiscard]] constexpr uint32_t padded(uint32_t rows) const {
    const Divisor& align = a_.seating.align;
    return (rows + align.value() - 1) / align * align.value();
  }

  // Returns the row after the expert's last, and its padding.
  CROSSDOCK_SHARED uint32_t seat(Status& status, int expert, uint32_t first_row, const uint32_t* table,
                                 int experts) const {
    uint32_t row = first_row;
    for (int owner = 0; owner < a_.plan.placement.ranks; ++owner) {
      a_.prefixes.before_owner[(owner * (experts + 1)) + expert] = row;
      row += table[(owner * tally_words_.value()) + expert];
    }
    const uint32_t end = first_row + padded(row - first_row);
    a_.offsets[expert] = static_cast<int32_t>(end);
    a_.counts[expert] = static_cast<int32_t>(row - first_row);
    if (a_.plan.is_open()) {
      a_.plan.ledger.gaps[expert] = {static_cast<int32_t>(row), static_cast<int32_t>(end - row)};
      if (!a_.plan.ledger.has_capacity) {
        status.counts[expert] = static_cast<int32_t>(row - first_row);
      }
    }
    return end;
  }

  CROSSDOCK_SHARED RouteSummary summarise(int ranks, const uint32_t* words, int experts) const {
    RouteSummary summary{.experts = a_.id_count};
    CROSSDOCK_NO_UNROLL
    for (int owner = 0; owner < ranks; ++owner, words += tally_words_.value()) {
      a_.prefixes.before_owner[(owner * (experts + 1)) + experts] = static_cast<uint32_t>(summary.rows);
      if (a_.plan.is_open()) {
        a_.plan.ledger.first_entries[owner] = static_cast<uint32_t>(summary.rows);
      }
      summary.rows += words[Tally::kEntries];
      const uint32_t tokens = words[Tally::kTokens];
      summary.most_tokens = greater(summary.most_tokens, static_cast<int32_t>(tokens % Tally::kSpoiled));
      if (tokens >= Tally::kSpoiled && summary.bad_rank < 0) {
        summary.bad_rank = owner;
      }
    }
    if (a_.plan.is_open()) {
      a_.plan.ledger.first_entries[ranks] = static_cast<uint32_t>(summary.rows);
    }
    return summary;
  }

  // `of_lanes`: the rows that each lane's experts need, together or at most.
  CROSSDOCK_SHARED void publish(Status& status, RouteSummary summary, const uint32_t* of_lanes,
                                int lanes) const {
    if (a_.plan.is_open()) {
      int64_t needed = 0;
      for (int lane = 0; lane < lanes; ++lane) {
        needed = a_.seating.apart ? greater<int64_t>(needed, of_lanes[lane]) : needed + of_lanes[lane];
      }
      // Beyond the limit those sums may have wrapped.
      summary.rows = summary.rows > kMaxRoutedRows || a_.plan.ledger.by_rank ? summary.rows : needed;
      *a_.plan.ledger.summary = summary;
    }
    if (!a_.plan.ledger.has_capacity) {
      status.route = summary;
    }
  }

  Arguments a_;
  Divisor tally_words_;
};

}  // namespace crossdock
