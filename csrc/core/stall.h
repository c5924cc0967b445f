// How an executor that has waited long lets the host know whom it waits for.
#pragma once

#include "core/atomics.h"
#include "core/deadline.h"
#include "core/status.h"

namespace crossdock {

// Shorter waits are ordinary, and cost nothing.
inline constexpr uint64_t kStallNanoseconds = 100'000'000;

// A kernel cannot read the host's clock, so a thread does this for it every few milliseconds.
inline void date_stall(Stall& stall) {
  if (const uint64_t waited = load_word(stall.waited_ns); waited != load_word(stall.dated_wait_ns)) {
    store_word(stall.dated_wait_ns, waited);
    store_word(stall.seen_ns, host_nanoseconds());
  }
}

// The caller has stored the rest.
CROSSDOCK_SHARED void note_stall(Stall& stall, int peer, uint64_t waited_ns) {
  store_word(stall.peer, peer);
  store_word(stall.waited_ns, waited_ns);
#ifndef __CUDA_ARCH__
  date_stall(stall);
#endif
}

}  // namespace crossdock
