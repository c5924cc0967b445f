// Lanes carry numbered chunks from one writer through a few slots, under credits.
//
// A ring lives at its writer, and any number of peers pull from it. An inbox lives at its one
// reader, and is pushed to. Either way a rank polls only its own window. A flag names the operation
// and the lap, so none is ever reset.
#pragma once

#include "algorithms/wait.h"

namespace crossdock {

template <FlagRow kReady, FlagRow kCredit>
struct Lanes {
  uint32_t offset;  // of the first slot in a half
  uint32_t slot_bytes;
  uint32_t depth;

  // The writer waits until `readers` have left the chunk's slot.
  template <class Executor>
  CROSSDOCK_SHARED bool await_room(Executor& ex, uint32_t chunk, Peers readers) const {
    return chunk < depth || await_flags(ex, kCredit, chunk - depth, readers);
  }

  template <class Executor>
  CROSSDOCK_SHARED void publish(Executor& ex, uint32_t chunk, Peers readers) const {
    set_flags(ex, kReady, chunk, readers);
  }

  template <class Executor>
  CROSSDOCK_SHARED bool await_chunk(Executor& ex, uint32_t chunk, Peers writers) const {
    return await_flags(ex, kReady, chunk, writers);
  }

  // The last lap needs no credit, so every write is awaited within its own operation.
  template <class Executor>
  CROSSDOCK_SHARED void release(Executor& ex, uint32_t chunk, uint32_t chunks, Peers writers) const {
    if (chunk + depth < chunks) {
      set_flags(ex, kCredit, chunk, writers);
    }
  }

 private:
  // The salt keeps ranks that disagree from taking each other's slots for their own kind.
  [[nodiscard]] CROSSDOCK_SHARED uint64_t tag(const ExecutorBase& ex, uint32_t chunk) const {
    constexpr int kLapBits = 16;
    const uint32_t lap = (chunk / depth) % (1U << kLapBits);
    return ((((ex.sequence << kLapBits) | lap) + ex.context.salt) << 1) | 1;
  }

  template <class Executor>
  CROSSDOCK_SHARED bool await_flags(Executor& ex, FlagRow row, uint32_t chunk, Peers peers) const {
    const uint64_t wanted = tag(ex, chunk);
    const uint32_t slot = chunk % depth;
    return await_all(ex, peers, [&](int peer) {
      const uint32_t at = ex.context.layout.flag(row, peer, slot);
      return load_flag(*ex.template window<uint64_t>(ex.rank(), at)) == wanted;
    });
  }

  template <class Executor>
  CROSSDOCK_SHARED void set_flags(Executor& ex, FlagRow row, uint32_t chunk, Peers peers) const {
    ex.signal(peers, ex.context.layout.flag(row, ex.rank(), chunk % depth), tag(ex, chunk));
  }
};

struct Ring : Lanes<FlagRow::kRingReady, FlagRow::kRingCredit> {
  [[nodiscard]] CROSSDOCK_SHARED std::byte* slot(const ExecutorBase& ex, int writer,
                                                 uint32_t chunk) const {
    return ex.window(writer, offset + (chunk % depth * slot_bytes));
  }
};

struct Inboxes : Lanes<FlagRow::kInboxReady, FlagRow::kInboxCredit> {
  [[nodiscard]] CROSSDOCK_SHARED std::byte* slot(const ExecutorBase& ex, int reader, int writer,
                                                 uint32_t chunk) const {
    return ex.window(reader, offset + (((chunk % depth * ex.ranks()) + writer) * slot_bytes));
  }
};

}  // namespace crossdock
