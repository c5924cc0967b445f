// What every operation has, whichever algorithm carries it out.
#pragma once

#include <chrono>
#include <string_view>

#include "core/atlas.h"
#include "core/status.h"
#include "transport/commands.h"
#include "transport/layout.h"

namespace crossdock {

// Some of a user's memory.
struct Span {
  std::byte* data = nullptr;
  uint64_t bytes = 0;
};

// One span for each peer: what a rank sends to it, or where that peer's data goes.
struct Spans {
  static constexpr int kEveryone = -1;

  Span first;
  int64_t stride = 0;
  const Span* table = nullptr;  // replaces `first` and `stride` where the spans are irregular
  int only = kEveryone;         // other peers' spans are empty
  // A short table travels with a launch.
  bool carries_table = false;
  std::array<Span, 8> carried{};

  CROSSDOCK_SHARED Span operator[](int peer) const {
    if (table != nullptr) {
      return carries_table ? carried[peer] : table[peer];
    }
    return only == kEveryone || only == peer ? Span{first.data + (stride * peer), first.bytes} : Span{};
  }
};

struct Operation {
  Signature signature;
  Spans sent;
  Spans received;
};

// Rows that lie one after another in a tensor, and `pitch` bytes apart in a buffer that has others too.
struct Packing {
  std::byte* loose;
  std::byte* packed;
  uint32_t bytes;
  uint32_t pitch;
  uint32_t rows;
};

// What a failed operation does about the work that follows it.
enum class Ending : uint8_t {
  kReport,  // nothing: the host is waiting and will raise
  kPoison,  // fill the outputs with NaN
  kHold,    // keep the stream blocked until the process has ended
};

// A rank's private counters. They live beside its executors, so that CUDA graphs can replay.
struct Progress {
  uint32_t next_ticket;
  uint64_t sequence;
  uint64_t owner;  // the launch that is running, or that failed
  uint64_t peer_bytes_sent;
  uint64_t commands_posted;
  uint64_t commands_taken;  // as last read from the queue
  uint32_t failed;
  uint32_t parties_done;
  uint32_t credits_owed;  // of a way
  uint32_t route_tasks_done;
  uint32_t first_bad_id;  // as the complement of its position, so that zero means none
};

class Doorbell;

// What a rank has besides, in a group that spans hosts.
struct Fabric {
  const Atlas* atlas = nullptr;
  std::byte* windows = nullptr;
  CommandQueue* commands = nullptr;
  Doorbell* doorbell = nullptr;
  int host = 0;
  bool captured = false;  // the launch is in a CUDA graph
};

// Where a rank works.
struct Station {
  std::byte* windows;  // by seat; across hosts, the boards
  Progress* progress;
  Status* status;
  Layout layout;
  int rank;
  int seat = rank;
  Fabric far{};
};

// Everything that an executor is told, apart from its job.
struct Context : Station {
  uint64_t timeout_ns;
  uint64_t launch;  // never zero
  Ending ending;
  Fingerprint fingerprint;
  uint64_t salt;  // a hash of the fingerprint
  Spans sent;
  Spans received;
};

inline Context make_context(const Station& station, const Operation& operation,
                            std::chrono::nanoseconds timeout, uint64_t launch, Ending ending) {
  const Fingerprint fingerprint = pack(operation.signature);
  const std::string_view bytes(reinterpret_cast<const char*>(fingerprint.data()), sizeof fingerprint);
  return {station,     static_cast<uint64_t>(timeout.count()), launch,         ending,
          fingerprint, std::hash<std::string_view>{}(bytes),   operation.sent, operation.received};
}

}  // namespace crossdock
