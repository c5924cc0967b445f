// Where everything lives in a window. All offset arithmetic on windows is here or in Lanes.
//
// A window has two equal halves, and operations alternate between them. No rank completes an
// operation before all have started it, so by the time a half is used again every rank has left it.
// That lets each operation cut the half's payload into slots that suit it.
//
//   half: | fingerprints | flags | packets | payload |
//
// In a group that spans hosts a window is all payload, and the rest is on a board with halves of its own.
#pragma once

#include "core/portable.h"

namespace crossdock {

// Each lane of an operation has a row of flags per peer, with one flag per slot.
enum class FlagRow : uint32_t {
  kRingReady,
  kRingCredit,
  kInboxReady,
  kInboxCredit,
  kCount,
  // Only boards have these. The last is two rows long.
  kPushCredit = kCount,
  kPushReady,
  kCountOnBoard = kPushReady + 2,
};

class Layout {
 public:
  static constexpr uint32_t kLine = 128;

  Layout() = default;
  constexpr Layout(uint64_t window_bytes, uint32_t ranks, uint32_t direct_bytes)
      : half_bytes_(static_cast<uint32_t>(window_bytes / 2)),
        ranks_(ranks),
        max_depth_(lesser(kDeepest, half_bytes_ / kOverheadShare / (ranks * kFlagRows * kWord))),
        direct_bytes_(round_down(lesser(direct_bytes, half_bytes_ / kOverheadShare / (ranks * 2)), 16)),
        packets_(round_up(flag(FlagRow::kCount, 0, 0), kLine)),
        payload_(round_up(packets(ranks), kLine)),
        payload_bytes_(half_bytes_ - payload_) {}

  // Here half(), fingerprint() and flag() are offsets on boards, and `ranks` counts all hosts.
  static constexpr Layout across_hosts(uint64_t window_bytes, uint32_t ranks) {
    constexpr uint32_t kFlagsPerRow = 16384;
    constexpr uint32_t kLargestPage = 64 * kKiB;
    Layout layout;
    layout.ranks_ = ranks;
    layout.max_depth_ = lesser(kFlagsPerRow / ranks, kDeepest / 4);
    layout.half_bytes_ = round_up(layout.flag(FlagRow::kCountOnBoard, 0, 0), kLargestPage / 2);
    layout.payload_bytes_ = static_cast<uint32_t>(window_bytes / 2);
    return layout;
  }

  [[nodiscard]] constexpr uint64_t window_bytes() const { return (uint64_t{payload_} + payload_bytes_) * 2; }
  [[nodiscard]] constexpr uint64_t board_bytes() const { return uint64_t{half_bytes_} * 2; }
  [[nodiscard]] constexpr int ranks() const { return static_cast<int>(ranks_); }
  [[nodiscard]] constexpr uint32_t max_depth() const { return max_depth_; }
  // The longest message that fits a peer's packets, which take two bytes for each of data.
  [[nodiscard]] constexpr uint32_t direct_bytes() const { return direct_bytes_; }
  [[nodiscard]] constexpr uint32_t payload_bytes() const { return payload_bytes_; }

  // Leaves out the start of the payload, for the second of two jobs that share an operation.
  constexpr void reserve(uint32_t bytes) {
    payload_ += bytes;
    payload_bytes_ -= bytes;
  }

  // From the first window to the half of `rank`'s that operation `sequence` uses.
  [[nodiscard]] constexpr uint64_t half(int rank, uint64_t sequence) const {
    return uint64_t{half_bytes_} * ((2 * static_cast<uint32_t>(rank)) + (sequence & 1));
  }

  // Offsets within a half. `peer` is the rank that writes there.
  [[nodiscard]] static constexpr uint32_t fingerprint(uint32_t peer) { return peer * kLine; }
  [[nodiscard]] constexpr uint32_t flag(FlagRow row, uint32_t peer, uint32_t slot) const {
    const uint32_t rows_before = (static_cast<uint32_t>(row) * ranks_) + peer;
    return fingerprint(ranks_) + (((rows_before * max_depth_) + slot) * kWord);
  }
  [[nodiscard]] constexpr uint32_t packets(uint32_t peer) const {
    return packets_ + (peer * direct_bytes_ * 2);
  }
  [[nodiscard]] constexpr uint32_t payload() const { return payload_; }

 private:
  static constexpr uint32_t kWord = sizeof(uint64_t);
  static constexpr uint32_t kFlagRows = static_cast<uint32_t>(FlagRow::kCount);
  static constexpr uint32_t kDeepest = 1024;
  static constexpr uint32_t kOverheadShare = 8;

  uint32_t half_bytes_ = 0;
  uint32_t ranks_ = 0;
  uint32_t max_depth_ = 0;
  uint32_t direct_bytes_ = 0;
  uint32_t packets_ = 0;
  uint32_t payload_ = 0;
  uint32_t payload_bytes_ = 0;
};

}  // namespace crossdock
