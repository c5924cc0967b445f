// Lanes carry numbered chunks from one writer through a few slots, under credits.
//
// A ring lives at its writer, and any number of peers pull from it. An inbox lives at its one
// reader, and is pushed to. Either way a rank polls only its own window. A flag names the operation
// and the lap, so none is ever reset.
#pragma once

#include "algorithms/wait.h"
#include "core/divisor.h"

namespace crossdock {

// A task's use of one slot: it awaits its peers' flags, reads or writes, and sets its own. Readers
// and writers share this code, which keeps a kernel within the instruction cache.
struct Turn {
  uint32_t slot;
  uint32_t lap;
  Peers peers;
  FlagRow awaited;
  FlagRow answered;
  bool writes;
  bool answers;

  // Always a barrier. Returns false if the operation failed.
  template <class Executor>
  CROSSDOCK_SHARED bool begin(Executor& ex) const {
    // A writer waits for the credits of the lap before, if there was one.
    const uint64_t wanted = lap_tag(ex, writes ? lap - 1 : lap);
    return await_all(ex, {peers.first, writes && lap == 0 ? 0 : peers.count}, [&](int peer) {
      const uint32_t at = ex.context.layout.flag(awaited, peer, slot);
      return load_flag(*ex.template window<uint64_t>(ex.rank(), at)) == wanted;
    });
  }

  template <class Executor>
  CROSSDOCK_SHARED void end(Executor& ex) const {
    if (answers) {
      ex.signal(peers, ex.context.layout.flag(answered, ex.rank(), slot), lap_tag(ex, lap));
    }
  }
};

template <FlagRow kReady, FlagRow kCredit>
struct Lanes {
  uint32_t offset = 0;  // of the first slot in a half
  uint32_t slot_bytes = 0;
  Divisor depth;

  Lanes() = default;
  constexpr Lanes(uint32_t offset, uint32_t slot_bytes, uint32_t depth)
      : offset(offset), slot_bytes(slot_bytes), depth(depth) {}

  [[nodiscard]] constexpr Turn write(uint32_t chunk, Peers readers) const {
    return {chunk % depth, chunk / depth, readers, kCredit, kReady, true, true};
  }

  // `reused`: the slot will take another chunk. The last lap needs no credit, so every write is
  // awaited within its own operation.
  [[nodiscard]] constexpr Turn read(uint32_t chunk, Peers writers, bool reused) const {
    return {chunk % depth, chunk / depth, writers, kReady, kCredit, false, reused};
  }

  [[nodiscard]] constexpr uint32_t next_in_slot(uint32_t chunk) const { return chunk + depth.value(); }
};

struct Ring : Lanes<FlagRow::kRingReady, FlagRow::kRingCredit> {
  using Lanes::Lanes;

  [[nodiscard]] CROSSDOCK_SHARED std::byte* slot(const ExecutorBase& ex, int writer, const Turn& turn) const {
    return ex.window(writer, offset + (turn.slot * slot_bytes));
  }
};

struct Inboxes : Lanes<FlagRow::kInboxReady, FlagRow::kInboxCredit> {
  using Lanes::Lanes;

  [[nodiscard]] CROSSDOCK_SHARED std::byte* slot(const ExecutorBase& ex, int reader, int writer,
                                                 const Turn& turn) const {
    return ex.window(reader, offset + (((turn.slot * ex.ranks()) + writer) * slot_bytes));
  }
};

}  // namespace crossdock
