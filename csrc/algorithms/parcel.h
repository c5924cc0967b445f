#pragma once

#include "algorithms/row_chunks.h"
#include "transport/commands.h"

namespace crossdock {

static_assert(Batch::kRows <= Cargo::kMostRows);

// The tokens of a chunk in a slot between hosts: a note for each, and then a row for each. Its writer
// leaves room for every token. The network carries only those that are needed, and closes the gaps.
struct Parcel {
  std::byte* slot;
  uint32_t kept;  // the tokens that take room
  uint32_t note_bytes;
  uint32_t row_bytes;

  static constexpr Parcel as_written(std::byte* slot, const RowChunk& chunk, uint32_t note_bytes) {
    return {slot, (1U << chunk.tokens) - 1, note_bytes, chunk.bytes};
  }

  static constexpr Parcel as_read(std::byte* slot, const RowChunk& chunk, uint32_t note_bytes, bool near,
                                  uint32_t mask) {
    return near ? as_written(slot, chunk, note_bytes) : Parcel{slot, mask, note_bytes, chunk.bytes};
  }

  template <class Note>
  [[nodiscard]] CROSSDOCK_SHARED Note* notes(int token) const {
    return reinterpret_cast<Note*>(slot + (before(token) * note_bytes));
  }

  [[nodiscard]] CROSSDOCK_SHARED std::byte* row(int token) const {
    return slot + (count_bits(kept) * note_bytes) + (before(token) * row_bytes);
  }

  // Of a parcel as written.
  [[nodiscard]] CROSSDOCK_SHARED Cargo cargo(uint32_t mask) const {
    return {.row_bytes = row_bytes,
            .note_bytes = static_cast<uint16_t>(note_bytes),
            .mask = static_cast<uint16_t>(mask),
            .rows = static_cast<uint16_t>(count_bits(kept))};
  }

 private:
  [[nodiscard]] CROSSDOCK_SHARED uint32_t before(int token) const {
    return count_bits(kept & ((1U << token) - 1));
  }
};

constexpr bool has_token(uint32_t mask, int token) { return (mask >> token & 1) != 0; }

}  // namespace crossdock
