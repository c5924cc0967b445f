#pragma once

#include "algorithms/geometry.h"
#include "algorithms/lanes.h"
#include "algorithms/plan.h"

namespace crossdock {

// The first step of a dispatch. Each rank numbers its top-k slots by expert and by rank, and tells
// every rank how many are coming. Prefix sums over those counts place every row.
//
// Tasks: one per block of tokens, then one per peer, then one that places.
class Route {
 public:
  struct Arguments {
    Plan plan;
    Prefixes prefixes;
    const void* ids;
    bool wide_ids;     // int64, not int32
    int32_t* offsets;  // [local experts]
    int32_t* counts;   // [local experts]
  };

  Route(const Geometry& geometry, const Arguments& arguments) : a_(arguments) {
    const uint32_t bytes = sizeof(Tally) + (a_.plan.placement.count(0) * sizeof(uint32_t));
    inboxes_ = {geometry.layout.payload(), round_up(bytes, Layout::kLine), 1};
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return a_.prefixes.blocks + a_.plan.placement.ranks + 1; }

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    const int peer_index = static_cast<int>(ticket) - a_.prefixes.blocks;
    if (peer_index < 0) {
      count_block(ex, static_cast<int>(ticket));
      return true;
    }
    return peer_index < ex.ranks() ? tell(ex, ex.everyone().at(peer_index, ex.ranks())) : place(ex);
  }

  // The host waits for a route, and raises before anything uses a failed one.
  template <class Visit>
  CROSSDOCK_SHARED static void for_each_result(const Context& /*context*/, Visit /*visit*/) {}

 private:
  // What one rank tells another. The counts of the reader's experts follow it.
  struct Tally {
    int64_t bad_id;
    int32_t bad_position;  // or -1
    uint32_t tokens;
    uint32_t entries;

    CROSSDOCK_SHARED uint32_t* counts() { return reinterpret_cast<uint32_t*>(this + 1); }
  };

  static constexpr uint32_t kDraftBytes = Batch::kLinks * sizeof(Choice);
  static_assert(kDraftBytes + ((kMaxExperts + kMaxRanks) * sizeof(uint32_t)) <= kScratchBytes);

  [[nodiscard]] CROSSDOCK_SHARED int64_t id_at(int position) const {
    return a_.wide_ids ? static_cast<const int64_t*>(a_.ids)[position]
                       : static_cast<const int32_t*>(a_.ids)[position];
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
      add_ordered(ex.context.progress->blocks_counted, 1);
    }
  }

  template <class Executor>
  CROSSDOCK_SHARED void draft(Executor& ex, int position, int slots, Choice* drafts,
                              uint32_t* counters) const {
    const Placement& placement = a_.plan.placement;
    for (int done = 0; done < slots; done += ex.width()) {
      const int slot = done + ex.lane();
      const int64_t id = slot < slots ? id_at(position + slot) : Choice::kNowhere;
      const bool chosen = id >= 0 && id < placement.experts;
      if (!chosen && id != Choice::kNowhere) {
        raise_to(ex.context.progress->first_bad_id, ~static_cast<uint32_t>(position + slot));
      }
      Choice choice{};
      choice.expert = chosen ? static_cast<int16_t>(id) : Choice::kNowhere;
      choice.rank = chosen ? static_cast<int16_t>(placement.rank_of(choice.expert)) : Choice::kNowhere;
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
  CROSSDOCK_SHARED bool tell(Executor& ex, int peer) const {
    Progress& progress = *ex.context.progress;
    const auto blocks = static_cast<uint32_t>(a_.prefixes.blocks);
    if (!await_all(ex, {ex.rank(), 1}, [&](int) { return load_flag(progress.blocks_counted) == blocks; })) {
      return false;
    }
    const Placement& placement = a_.plan.placement;
    const int experts = placement.count(peer);
    const Turn turn = inboxes_.write(0, {peer, 1});
    auto* tally = reinterpret_cast<Tally*>(inboxes_.slot(ex, peer, ex.rank(), turn));
    for_lanes(ex, experts + 1, [&](int i) {
      uint32_t& total = i < experts ? tally->counts()[i] : tally->entries;
      total = scan_blocks(i < experts ? placement.first(peer) + i : placement.experts + peer);
    });
    if (ex.lane() == ex.width() - 1) {
      const auto bad_position = static_cast<int32_t>(~load_word(progress.first_bad_id));
      tally->tokens = a_.plan.tokens;
      tally->bad_position = bad_position;
      tally->bad_id = bad_position >= 0 ? id_at(bad_position) : 0;
    }
    turn.end(ex);
    return true;
  }

  template <class Executor>
  CROSSDOCK_SHARED bool place(Executor& ex) const {
    const Turn turn = inboxes_.read(0, ex.everyone(), /*reused=*/false);
    if (!turn.begin(ex)) {
      return false;
    }
    // Scratch holds every tally, owner after owner, and then each lane's total.
    const int experts = a_.plan.placement.count(ex.rank());
    const int pitch = experts + 1;
    auto* heads = reinterpret_cast<Tally*>(ex.scratch());
    auto* table = reinterpret_cast<uint32_t*>(heads + ex.ranks());
    uint32_t* lane_totals = table + (ex.ranks() * pitch);
    static_assert((kMaxRanks * sizeof(Tally)) + ((kMaxExperts + (3 * kMaxRanks)) * sizeof(uint32_t)) <=
                  kScratchBytes);
    for_lanes(ex, ex.ranks() * pitch, [&](int i) {
      Tally& tally = *reinterpret_cast<Tally*>(inboxes_.slot(ex, ex.rank(), i / pitch, turn));
      if (i % pitch < experts) {
        table[i] = tally.counts()[i % pitch];
      } else {
        heads[i / pitch] = tally;
      }
    });
    ex.sync();

    // Each lane takes a run of experts.
    const int run = ceil_div(experts, ex.width());
    const int begin = lesser(ex.lane() * run, experts);
    const int end = lesser(begin + run, experts);
    uint32_t rows = 0;
    for (int expert = begin; expert < end; ++expert) {
      for (int owner = 0; owner < ex.ranks(); ++owner) {
        rows += table[(owner * pitch) + expert];
      }
    }
    lane_totals[ex.lane()] = rows;
    ex.sync();
    rows = 0;
    for (int lane = 0; begin < end && lane < ex.lane(); ++lane) {
      rows += lane_totals[lane];
    }
    for (int expert = begin; expert < end; ++expert) {
      const uint32_t first_row = rows;
      for (int owner = 0; owner < ex.ranks(); ++owner) {
        a_.prefixes.before_owner[(owner * pitch) + expert] = rows;
        rows += table[(owner * pitch) + expert];
      }
      a_.offsets[expert] = static_cast<int32_t>(rows);
      a_.counts[expert] = static_cast<int32_t>(rows - first_row);
    }
    if (ex.lane() == ex.width() - 1) {
      summarise(ex, heads, pitch);
    }
    return true;
  }

  CROSSDOCK_SHARED void summarise(const ExecutorBase& ex, const Tally* heads, int pitch) const {
    RouteSummary summary{.rows = 0, .most_tokens = 0, .bad_rank = -1, .bad_position = 0, .bad_id = 0};
    for (int owner = 0; owner < ex.ranks(); ++owner) {
      const Tally& tally = heads[owner];
      a_.prefixes.before_owner[(owner * pitch) + pitch - 1] = static_cast<uint32_t>(summary.rows);
      summary.rows += tally.entries;
      summary.most_tokens = greater(summary.most_tokens, tally.tokens);
      if (tally.bad_position >= 0 && summary.bad_rank < 0) {
        summary.bad_rank = owner;
        summary.bad_position = tally.bad_position;
        summary.bad_id = tally.bad_id;
      }
    }
    ex.context.status->route = summary;
  }

  Arguments a_;
  Inboxes inboxes_{};
};

}  // namespace crossdock
