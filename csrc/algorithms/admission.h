// With a capacity, no host looks at a route before its rows move. So the ranks tell each other whether their
// rows fit, and all refuse the dispatch if any must.
#pragma once

#include "algorithms/counting.h"
#include "algorithms/far_flags.h"

namespace crossdock {

// A word beside its writer's fingerprint, which its reader clears.
class Occupancy {
 public:
  CROSSDOCK_SHARED static uint64_t of(int64_t needed, int capacity) {
    return kMark | (static_cast<uint64_t>(lesser(needed, INT32_MAX)) << 32) | static_cast<uint32_t>(capacity);
  }
  static constexpr int needed(uint64_t word) { return static_cast<int>((word & ~kMark) >> 32); }
  static constexpr int capacity(uint64_t word) { return static_cast<int>(word & INT32_MAX); }
  static constexpr bool fits(uint64_t word) { return needed(word) <= capacity(word); }

  static constexpr uint32_t offset(int writer) { return Layout::fingerprint(writer) + sizeof(Fingerprint); }
  CROSSDOCK_SHARED static uint64_t& from(const ExecutorBase& ex, int writer) {
    return *ex.window<uint64_t>(ex.context.seat, offset(writer));
  }

 private:
  static constexpr uint64_t kMark = uint64_t{1} << 63;
};

template <bool kFar, class Executor>
CROSSDOCK_SHARED bool exchange_occupancy(Executor& ex, uint64_t mine) {
  const uint32_t offset = Occupancy::offset(ex.rank());
  if constexpr (kFar) {
    if (!raise_each(ex, atlas_of(ex).hosts(), [&](int i) {
          return notify(ex, Audience::whole(ex, host_after(ex, i)), offset, {mine}, 1, {});
        })) {
      return false;
    }
  } else {
    for_lanes(ex, ex.ranks(),
              [&](int peer) { store_flag(*ex.template window<uint64_t>(peer, offset), mine); });
  }
  return await_all(ex, ex.everyone(), [&](int peer) { return load_flag(Occupancy::from(ex, peer)) != 0; });
}

// One lane. Returns false if the process is to end for it.
CROSSDOCK_SHARED_COLD inline bool refuse(const Context& context, uint64_t sequence, RouteSummary& summary) {
  // Not the caller's, whose address would keep it out of registers.
  const ExecutorBase ex(context, sequence, 0);
  for (int peer = 0; peer < ex.ranks(); ++peer) {
    const uint64_t word = load_word(Occupancy::from(ex, peer));
    if (!Occupancy::fits(word) && Occupancy::needed(word) > summary.needed) {
      summary.full_rank = peer;
      summary.needed = Occupancy::needed(word);
      summary.capacity = Occupancy::capacity(word);
    }
  }
  Status& status = *ex.context.status;
  if (load_flag(status.refused) == 0) {
    status.refusal = summary;
    store_flag(status.refused, 1);
  }
  if (ex.context.ending == Ending::kHold) {
    report(ex.context, ex.sequence, {Cause::kRefused, ex.rank()});
  }
  return ex.context.ending != Ending::kHold;
}

// For the team that has placed the rows. Afterwards every rank has read all tallies, so their slots are free.
// Returns false on failure, which a refusal is not: it leaves a plan with no tokens.
template <bool kFar, class Executor>
CROSSDOCK_SHARED bool admit(Executor& ex, const Counting::Arguments& route) {
  const Ledger& ledger = route.plan.ledger;
  ex.sync();
  bool sound = !ledger.summary->is_refused();
  if (!exchange_occupancy<kFar>(ex, Occupancy::of(ledger.summary->rows, route.seating.capacity))) {
    return false;
  }
  for_lanes(ex, ex.ranks(),
            [&](int peer) { sound = sound && Occupancy::fits(load_word(Occupancy::from(ex, peer))); });
  if (!ex.all(sound)) {
    for_lanes(ex, route.plan.placement.count(ex.rank()),
              [&](int expert) { route.offsets[expert] = route.counts[expert] = 0; });
    for_lanes(ex, ex.ranks() + 1, [&](int owner) { ledger.first_entries[owner] = 0; });
    if (!ex.all(ex.lane() != 0 || refuse(ex.context, ex.sequence, *ledger.summary))) {
      return false;
    }
  }
  for_lanes(ex, ex.ranks(), [&](int peer) { store_word(Occupancy::from(ex, peer), 0); });
  return true;
}

}  // namespace crossdock
