// The one way in which an algorithm waits, and what ends a wait that cannot succeed.
#pragma once

#include "algorithms/executor.h"
#include "algorithms/fingerprints.h"
#include "core/interrupt.h"
#include "core/stall.h"

namespace crossdock {

struct Obstacle {
  Cause cause;
  int peer;
};

// Records the rank's first fault for the host, and stops its other executors.
CROSSDOCK_SHARED_COLD inline void report(const Context& context, uint64_t sequence, Obstacle obstacle) {
  if (replace_if(context.progress->failed, 0, 1) != 0) {
    return;
  }
  Fault& fault = context.status->fault;
  fault.cause = obstacle.cause;
  fault.peer = obstacle.peer;
  fault.sequence = sequence;
  fault.timeout_ns = context.timeout_ns;
  uint64_t* found = fingerprint_in(context, sequence, context.seat, obstacle.peer);
  for (int i = 0; i < kFingerprintWords; ++i) {
    fault.expected[i] = fingerprint_word(context, context.received, obstacle.peer, i);
    fault.found[i] = load_word(found[i]) & kFingerprintMask;
  }
  for (int peer = 0; peer < context.layout.ranks(); ++peer) {
    fault.absent[peer] = compare_fingerprint(context, sequence, peer) == Verdict::kAbsent;
  }
  store_flag(context.status->faulted, 1);
}

CROSSDOCK_SHARED_COLD inline Obstacle find_obstacle(const Context& context, uint64_t sequence,
                                                    uint64_t elapsed_ns, int awaited) {
  // Read first: a peer's reason for leaving reaches the abort word before its departure shows.
  Status& status = *context.status;
  int departed = load_flag(status.departed[awaited]) != 0 ? awaited : Atlas::kNobody;
  int absent = Atlas::kNobody;
  for (int peer = 0; peer < context.layout.ranks(); ++peer) {
    const Verdict verdict = compare_fingerprint(context, sequence, peer);
    if (verdict == Verdict::kDiffers) {
      return {Cause::kMismatch, peer};
    }
    absent = verdict == Verdict::kAbsent && absent == Atlas::kNobody ? peer : absent;
    // Those who wait for a rank may not be those who see it leave.
    if (verdict == Verdict::kAbsent && (context.far.atlas != nullptr || elapsed_ns > kStallNanoseconds) &&
        load_flag(status.departed[peer]) != 0 &&
        compare_fingerprint(context, sequence, peer) == Verdict::kAbsent) {
      departed = peer;
    }
  }
  // Across hosts it may have been a gateway. On one, it cannot have finished what another has not started.
  if (departed == Atlas::kNobody &&
      (context.far.atlas != nullptr || (absent != Atlas::kNobody && elapsed_ns > kStallNanoseconds))) {
    departed = static_cast<int>(load_flag(status.lost)) - 1;
  }
  if (elapsed_ns > kStallNanoseconds) {
    store_word(status.stall.sequence, sequence);
    for (int i = 0; i < kFingerprintWords; ++i) {
      store_word(status.stall.fingerprint[i], context.fingerprint[i]);
    }
    note_stall(status.stall, absent != Atlas::kNobody ? absent : awaited, elapsed_ns);
  }
  if (load_word(context.progress->failed) != 0 || load_flag(status.abort) != 0) {
    return {Cause::kAborted, awaited};
  }
  if (departed != Atlas::kNobody) {
    return {Cause::kDeparted, departed};
  }
  return {expiry(status, elapsed_ns, context.timeout_ns), awaited};
}

// One lane waits until `ready()`, which depends on `peer`. Returns false if the operation failed.
template <class Executor, class Ready>
CROSSDOCK_SHARED bool await(Executor& ex, int peer, Ready ready) {
  Obstacle obstacle{Cause::kNone, peer};
  // An obstacle counts only after one more look: a peer may have done its part just before it left.
  for (auto backoff = ex.backoff(); !ready();) {
    if (obstacle.cause != Cause::kNone) {
      report(ex.context, ex.sequence, obstacle);
      return false;
    }
    if (backoff.pause()) {
      obstacle = find_obstacle(ex.context, ex.sequence, ex.now() - ex.started, peer);
    }
  }
  return true;
}

// What a flag holds: the operation and the lap. The salt keeps ranks that disagree from taking each
// other's slots for their own kind.
CROSSDOCK_SHARED uint64_t lap_tag(const ExecutorBase& ex, uint32_t lap) {
  constexpr int kLapBits = 16;
  return ((((ex.sequence << kLapBits) | (lap % (1U << kLapBits))) + ex.context.salt) << 1) | 1;
}

// The team waits until `ready(peer)` for each of `peers`. The last lanes poll, so that the first
// can meanwhile fetch what the task needs next.
template <class Executor, class Ready>
CROSSDOCK_SHARED bool await_all(Executor& ex, Peers peers, Ready ready) {
  bool ok = true;
  CROSSDOCK_NO_UNROLL
  for (int i = ex.width() - 1 - ex.lane(); ok && i < peers.count; i += ex.width()) {
    const int peer = peers.at(i, ex.ranks());
    ok = await(ex, peer, [&] { return ready(peer); });
  }
  return ex.all(ok);
}

}  // namespace crossdock
