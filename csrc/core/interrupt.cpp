#include "core/interrupt.h"

#include <csignal>
#include <mutex>

#include "core/deadline.h"

namespace crossdock {
namespace {

std::atomic<uint64_t> last_interrupt_ns = 0;
std::atomic<void (*)(int)> next_handler = nullptr;

void note_interrupt(int signal) {
  last_interrupt_ns = host_nanoseconds();
  next_handler.load()(signal);
}

}  // namespace

void watch_for_interrupts() {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  const auto handler = action.sa_handler;
  // Another library's may call this one in turn, so only the first is followed.
  const bool is_plain = (action.sa_flags & SA_SIGINFO) == 0 && handler != SIG_DFL && handler != SIG_IGN;
  if (is_plain && (next_handler == nullptr || next_handler == handler)) {
    next_handler = handler;
    action.sa_handler = note_interrupt;
    sigaction(SIGINT, &action, nullptr);
  }
}

uint64_t nanoseconds_since_interrupt() {
  constexpr uint64_t kMemoryNanoseconds = 5'000'000'000;
  const uint64_t last = last_interrupt_ns;
  const uint64_t since = last != 0 ? host_nanoseconds() - last : 0;
  return since < kMemoryNanoseconds ? since : 0;
}

void publish_interrupt(Status& status) {
  // By the time that a kernel reads it, more has passed.
  constexpr uint64_t kStaleNanoseconds = 100'000'000;
  const uint64_t since = nanoseconds_since_interrupt();
  store_word(status.since_interrupt_ns, since != 0 ? since + kStaleNanoseconds : 0);
}

bool is_interrupted(uint64_t began_ns) {
  const uint64_t waited = host_nanoseconds() - began_ns;
  return is_interrupted(waited, nanoseconds_since_interrupt());
}

Error interruption(const Roster& roster) {
  return roster.error(text(roster.describe({roster.rank}), " was interrupted while it waited"),
                      {roster.rank});
}

}  // namespace crossdock
