// The life of an operation on one rank.
//
// A job is a list of tasks, in an order in which each depends only on earlier ones, on any rank.
// Executors claim tasks by ticket and block in them. The earliest unfinished task can therefore
// always run, so one executor is enough and no number of them can deadlock.
//
// A job has `tasks()`, `run(executor, task)`, which returns false on failure, and
// `for_each_result(context, visit)`. An open job has `run_all` in place of `run`.
#pragma once

#include "algorithms/open.h"

namespace crossdock {

template <class Executor>
CROSSDOCK_SHARED void announce(Executor& ex) {
  for_lanes(ex, ex.ranks() * kFingerprintWords, [&](int i) {
    const int peer = i / kFingerprintWords;
    const int word = i % kFingerprintWords;
    store_word(fingerprint_in(ex.context, ex.sequence, peer, ex.rank())[word],
               fingerprint_stamp(ex.sequence) | fingerprint_word(ex.context, ex.context.sent, peer, word));
  });
}

// A peer that differs is never ready, and the wait then finds out why.
template <class Executor>
CROSSDOCK_SHARED bool agree(Executor& ex) {
  return await_all(ex, ex.everyone(), [&](int peer) {
    return compare_fingerprint(ex.context, ex.sequence, peer) == Verdict::kAgrees;
  });
}

// Returns false on failure.
template <class Executor, class Job>
CROSSDOCK_SHARED bool run_tasks(Executor& ex, const Job& job) {
  uint32_t tasks = job.tasks();
  uint32_t ticket = ex.claim();
  if (ticket == 0) {
    if constexpr (kIsFar<Job>) {
      announce_far(ex);
    } else {
      announce(ex);
    }
  }
  if constexpr (kIsOpen<Job>) {
    if (!job.run_all(ex, ticket, tasks)) {
      return false;
    }
  } else {
    for (; ticket < tasks; ticket = ex.claim()) {
      if (!job.run(ex, ticket)) {
        return false;
      }
    }
  }
  return ticket != tasks || agree(ex);
}

// A party is a CUDA block or a CPU thread. These are for one of its threads.
struct Entry {
  uint64_t sequence;
  bool admitted;  // false: another launch is running, or an earlier one failed
  bool failed;
};

CROSSDOCK_SHARED Entry claim_for(Progress& progress, uint64_t launch, bool claims = true) {
  const uint64_t owner = claims ? replace_if(progress.owner, 0, launch) : 0;
  return {.sequence = load_word(progress.sequence),
          .admitted = owner == 0 || owner == launch,
          .failed = load_word(progress.failed) != 0};
}

CROSSDOCK_SHARED Entry enter(const Context& context) {
  const Entry entry = claim_for(*context.progress, context.launch);
  if (!entry.admitted) {
    report(context, entry.sequence, {Cause::kOverlap, context.rank});
  }
  return entry;
}

enum class Outcome : uint8_t { kOthersRunning, kSucceeded, kFailed };

// Counts a party as ended. `sound`: nothing has failed in it. The last to end learns of the others.
CROSSDOCK_SHARED Outcome count_party(Progress& progress, uint32_t parties, bool sound) {
  constexpr uint32_t kFailure = 1 << 16;
  const uint32_t mine = sound ? 1 : 1 + kFailure;
  const uint32_t all = mine + (parties > 1 ? add_ordered(progress.parties_done, mine) : 0);
  if (all % kFailure != parties) {
    return Outcome::kOthersRunning;
  }
  return all > kFailure ? Outcome::kFailed : Outcome::kSucceeded;
}

CROSSDOCK_SHARED Outcome leave(const Context& context, const Entry& entry, uint32_t parties, bool sound) {
  Progress& progress = *context.progress;
  if (!entry.admitted) {
    return Outcome::kFailed;
  }
  const Outcome outcome = count_party(progress, parties, sound);
  if (outcome == Outcome::kOthersRunning) {
    return outcome;
  }
  progress.parties_done = 0;
  progress.route_tasks_done = 0;
  progress.first_bad_id = 0;
  progress.next_ticket = 0;
  if (outcome == Outcome::kSucceeded) {
    store_word(progress.sequence, entry.sequence + 1);
    store_word(progress.owner, 0);
  }
  return outcome;
}

}  // namespace crossdock
