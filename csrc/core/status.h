// The page of host memory through which a rank's executors and its host threads talk.
#pragma once

#include <array>

#include "core/limits.h"
#include "core/route_summary.h"
#include "core/signature.h"

namespace crossdock {

enum class Cause : uint32_t {
  kNone,
  kAborted,
  kMismatch,
  kDeparted,
  kTimeout,
  kOverlap,
  kInterrupted,
  kRefused
};

// The send or recv that gave up.
struct Mail {
  enum class Kind : uint8_t { kNone, kSend, kRecv };

  Kind kind;
  bool on_gpu;
  Envelope expected;
  Envelope found;
};

const char* name(Mail::Kind kind);

// Why an operation gave up.
struct Fault {
  Cause cause;
  int32_t peer;  // negative for a recv from anyone
  Mail mail;
  uint64_t sequence;
  uint64_t timeout_ns;
  Fingerprint expected;
  Fingerprint found;
  std::array<bool, kMaxRanks> absent;  // ranks that had not started the operation
};

// A long wait. Each word is written on its own, by any executor, so they may be of different waits.
struct Stall {
  uint64_t sequence;
  Fingerprint fingerprint;
  uint32_t mail;  // a Mail::Kind
  int32_t peer;
  uint64_t waited_ns;
  // Written by the host.
  uint64_t dated_wait_ns;
  uint64_t seen_ns;
};

struct Status {
  // Written by the host.
  uint32_t abort;
  std::array<uint32_t, kMaxRanks> departed;
  uint32_t lost;  // one more than a rank that vanished a while ago
  uint64_t since_interrupt_ns;

  // Written by executors.
  uint32_t faulted;   // a flag for `fault`
  uint32_t holding;   // a failed kernel is holding its stream until the process ends
  uint64_t reported;  // the last launch that the host waited for; a flag for `route` and `counts`
  Fault fault;
  RouteSummary route;
  uint32_t refused;  // a flag for `refusal`, which the host clears
  RouteSummary refusal;
  Stall stall;
  std::array<int32_t, kMaxExperts> counts;  // of this rank's experts, if the route's plan is open
};

Error explain(const Fault& fault, const Roster& roster);

}  // namespace crossdock
