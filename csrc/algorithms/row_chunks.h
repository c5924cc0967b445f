#pragma once

#include "algorithms/geometry.h"
#include "algorithms/plan.h"

namespace crossdock {

// Some columns of some consecutive tokens.
struct RowChunk {
  int first_token;
  int tokens;  // of the rank that has most
  uint32_t piece;
  uint64_t column;
  uint32_t bytes;

  [[nodiscard]] constexpr int tokens_below(int end) const {
    return greater(lesser(tokens, end - first_token), 0);
  }
};

// How far a batch goes.
struct Reach {
  int tokens;  // of the rank that has most
  uint32_t chunks;
  bool refused = false;  // there are no rows
};

// What each token of an open pass may have besides.
struct Extras {
  uint32_t scales_per_line = 0;
  int links = 0;
};

// Cuts a batch into chunks that fit a slot: several narrow rows, or a piece of a very wide one.
// A slot holds the rows, their scales if they have any, and `note_bytes` for each of their top-k slots.
class RowChunks {
 public:
  RowChunks() = default;
  constexpr RowChunks(const Geometry& geometry, Allowance allowance, const Plan& plan, uint64_t row_bytes,
                      uint32_t note_bytes, uint32_t lanes, Extras extras)
      : row_bytes_(row_bytes), most_tokens_(plan.most_tokens), has_no_bound_(plan.ledger.has_capacity) {
    const uint32_t notes = round_up(note_bytes * plan.top_k, geometry.atlas != nullptr ? kVectorBytes : 1);
    const uint32_t for_rows = greater(geometry.widest_row, allowance.slot);
    // Notes and scales are not staged, so they must not cost a chunk one of its rows.
    const uint32_t room = geometry.fit_slot(for_rows + (for_rows / 8) + notes + Layout::kLine, lanes);
    uint32_t widest = room - lesser(notes, room / 2);
    if (extras.scales_per_line > 0) {
      widest = greater((widest - (3 * kVectorBytes)) / (Layout::kLine + extras.scales_per_line), 1) *
               Layout::kLine;
    }
    widest = lesser(round_down(widest, Layout::kLine), geometry.widest_row);
    pieces_ = Divisor(static_cast<uint32_t>(greater(ceil_div(row_bytes, widest), 1)));
    pitch_ = static_cast<uint32_t>(pieces() == 1 ? row_bytes
                                                 : round_up(ceil_div(row_bytes, pieces()), Layout::kLine));
    scales_pitch_ = greater(ceil_div(pitch_, Layout::kLine), 1) * extras.scales_per_line;
    stride_ = scales_pitch_ > 0 ? round_up(pitch_, kVectorBytes) : pitch_;
    scales_divisor_ = Divisor(greater(scales_pitch_, 1));

    // Small batches get small chunks, so that every executor has one.
    int64_t share = int64_t{plan.most_tokens} * geometry.ranks() / geometry.executors;
    if (geometry.atlas != nullptr) {
      share = greater(int64_t{plan.most_tokens} * geometry.atlas->hosts() / geometry.executors,
                      lesser<int64_t>(ceil_div(kGoodMessage, greater(pitch_, 1)), plan.most_tokens));
    }
    const uint32_t fitting = lesser(allowance.slot / greater(round_up(pitch_, kVectorBytes), 1),
                                    (room - kVectorBytes) / (with_scales(pitch_) + notes));
    const int batch_limit = lesser(Batch::kRows, Batch::kLinks / (plan.top_k + extras.links));
    const int64_t tokens = lesser(lesser(share, fitting), batch_limit);
    tokens_ = pieces() > 1 ? 1 : static_cast<int>(greater(tokens, 1));

    notes_offset_ = round_up(tokens_ * with_scales(pitch_), kVectorBytes);
    slot_bytes_ = round_up(notes_offset_ + (tokens_ * notes), Layout::kLine);
    per_chunk_ = Divisor(tokens_);
  }

  [[nodiscard]] constexpr uint64_t count() const {
    return ceil_div<uint64_t>(most_tokens_, tokens_) * pieces();
  }
  // No batch that these chunks serve has more.
  [[nodiscard]] constexpr uint64_t bound() const { return has_no_bound_ ? UINT64_MAX : count(); }
  [[nodiscard]] constexpr int most_tokens() const { return most_tokens_; }
  [[nodiscard]] constexpr Reach reach(int tokens, bool refused = false) const {
    return {tokens, static_cast<uint32_t>((tokens + tokens_ - 1) / per_chunk_) * pieces(), refused};
  }
  // The room that `bytes` of a row take in a slot, and which of the row's scales go with a piece.
  [[nodiscard]] constexpr uint32_t with_scales(uint32_t bytes) const {
    return scales_pitch_ == 0 ? bytes : round_up(bytes, kVectorBytes) + round_up(scales_pitch_, kVectorBytes);
  }
  [[nodiscard]] constexpr const Divisor& scales_pitch() const { return scales_divisor_; }
  [[nodiscard]] constexpr uint32_t pieces() const { return pieces_.value(); }
  [[nodiscard]] constexpr uint32_t slot_bytes() const { return slot_bytes_; }
  [[nodiscard]] constexpr int tokens_within(uint32_t bytes) const {
    return static_cast<int>(greater(bytes / greater(round_up(pitch_, kVectorBytes), 1), 1));
  }

  [[nodiscard]] bool aligned_with(const void* rows, const void* tokens) const {
    return row_bytes_ % kVectorBytes == 0 && is_aligned(rows, kVectorBytes) &&
           is_aligned(tokens, kVectorBytes);
  }

  [[nodiscard]] CROSSDOCK_SHARED std::byte* row_in(std::byte* slot, int token) const {
    return slot + (token * stride_);
  }
  [[nodiscard]] CROSSDOCK_SHARED std::byte* scales_in(std::byte* slot, int token) const {
    return row_in(slot, tokens_) + (token * scales_pitch_);
  }
  template <class Note>
  [[nodiscard]] CROSSDOCK_SHARED Note* notes_in(std::byte* slot) const {
    return reinterpret_cast<Note*>(slot + notes_offset_);
  }

  [[nodiscard]] constexpr RowChunk at(uint32_t chunk, Reach reach) const {
    const int first_token = static_cast<int>(chunk / pieces_) * tokens_;
    const uint32_t piece = chunk % pieces_;
    const uint64_t column = lesser(uint64_t{piece} * pitch_, row_bytes_);
    return {first_token, lesser(tokens_, reach.tokens - first_token), piece, column,
            clipped(column, pitch_, row_bytes_)};
  }

 private:
  // Shorter writes waste a NIC.
  static constexpr uint32_t kGoodMessage = 64 * kKiB;

  uint64_t row_bytes_ = 0;
  int most_tokens_ = 0;
  int tokens_ = 0;
  Divisor pieces_;
  uint32_t pitch_ = 0;
  uint32_t notes_offset_ = 0;
  uint32_t slot_bytes_ = 0;
  uint32_t stride_ = 0;
  uint32_t scales_pitch_ = 0;
  Divisor scales_divisor_;
  Divisor per_chunk_;
  bool has_no_bound_ = false;
};

}  // namespace crossdock
