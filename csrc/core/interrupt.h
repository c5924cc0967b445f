// Ctrl-C ends the waits that it finds in progress. Python cannot raise KeyboardInterrupt until they have.
#pragma once

#include "core/atomics.h"
#include "core/status.h"

namespace crossdock {

// Goes in front of the handler that SIGINT has now, and lasts until somebody sets another.
void watch_for_interrupts();

// Zero unless there was one in the last few seconds.
uint64_t nanoseconds_since_interrupt();

// For kernels. Call it every few milliseconds.
void publish_interrupt(Status& status);

// A wait that is about to end anyway gets a moment to. One that began later is the program's clean-up.
constexpr bool is_interrupted(uint64_t waited_ns, uint64_t since_interrupt_ns) {
  constexpr uint64_t kGraceNanoseconds = 500'000'000;
  return since_interrupt_ns > kGraceNanoseconds && waited_ns > since_interrupt_ns;
}

// Whether a wait of this length has to end, and why.
CROSSDOCK_SHARED Cause expiry([[maybe_unused]] Status& status, uint64_t waited_ns, uint64_t timeout_ns) {
#ifdef __CUDA_ARCH__
  const uint64_t since = load_word(status.since_interrupt_ns);
#else
  const uint64_t since = nanoseconds_since_interrupt();
#endif
  if (is_interrupted(waited_ns, since)) {
    return Cause::kInterrupted;
  }
  return waited_ns > timeout_ns ? Cause::kTimeout : Cause::kNone;
}

// For a wait on the host that began at `began_ns`, as host_nanoseconds gave it.
bool is_interrupted(uint64_t began_ns);
Error interruption(const Roster& roster);

}  // namespace crossdock
