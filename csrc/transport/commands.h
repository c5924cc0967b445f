// The whole contract between executors and the proxy thread: commands, in a queue in host memory.
#pragma once

#include <array>

#include "core/atomics.h"

namespace crossdock {

// Words that the receiving proxy stores on the boards of some seats of its host, once the cargo has
// landed. They are a flag or a fingerprint.
struct Notice {
  std::array<uint64_t, 4> words;
  uint32_t offset;  // within a board
  uint8_t first_seat;
  uint8_t last_seat;
  uint16_t word_count;
};

// What goes from this rank's window to the peer's. At `from` are `rows` notes and then as many rows.
// Those in `mask` land at `to` in the same order, with no gaps.
struct Cargo {
  static constexpr int kMostRows = 16;

  uint32_t from = 0;
  uint32_t to = 0;
  uint32_t row_bytes = 0;
  uint16_t note_bytes = 0;
  uint16_t mask = 0;
  uint16_t rows = 0;

  static constexpr Cargo plain(uint32_t bytes) { return {.row_bytes = bytes, .mask = 1, .rows = 1}; }
};

// Where in a window the word lands that tests a new link.
inline constexpr uint32_t kProbeOffset = 4096;

// No command moves more.
inline constexpr uint32_t kLongestCargo = kMiB;

// One cache line. Cargo's fields are spelled out because its padding would not fit.
struct alignas(64) Command {
  Notice notice;
  uint32_t from;
  uint32_t to;
  uint32_t row_bytes;
  uint16_t note_bytes;
  uint16_t mask;
  uint16_t rows;
  uint16_t peer;
  uint32_t ready;  // a flag for the rest, which the proxy clears
};

static_assert(sizeof(Command) == 64);

// Executors number their commands with a private counter, so nobody needs atomics on this memory.
struct CommandQueue {
  static constexpr uint32_t kSlots = 2048;

  std::array<Command, kSlots> slots;
  // Written by the proxy: how many commands have left their slots, and how many no longer need it.
  alignas(64) uint64_t taken;
  uint64_t settled;
  // Written by a CPU executor: what it waits for `settled` to reach.
  alignas(64) uint64_t awaited;
  // Eager launches: the last that has ended, which kernels write, and the last that was made. Kernels on
  // one track end in order. A link's sends have the second.
  alignas(64) std::array<uint64_t, 2> finished;
  alignas(64) std::array<uint64_t, 2> launched;
};

// After all that the caller has seen written. The slot must be free.
CROSSDOCK_SHARED void put_command(CommandQueue& queue, uint64_t number, int peer, const Notice& notice,
                                  const Cargo& cargo) {
  Command& command = queue.slots[number % CommandQueue::kSlots];
  command.notice = notice;
  command.from = cargo.from;
  command.to = cargo.to;
  command.row_bytes = cargo.row_bytes;
  command.note_bytes = cargo.note_bytes;
  command.mask = cargo.mask;
  command.rows = cargo.rows;
  command.peer = static_cast<uint16_t>(peer);
  store_flag(command.ready, 1);
}

}  // namespace crossdock
