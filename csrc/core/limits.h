// The product's stated limits. docs/reference.md lists them.
#pragma once

#include "core/portable.h"

namespace crossdock {

inline constexpr int kMaxRanks = 1024;
inline constexpr int kMaxHosts = 256;
inline constexpr int kMaxSeats = 256;  // ranks on one host
inline constexpr int kMaxExperts = 4096;
inline constexpr int kMaxTopK = 64;
inline constexpr int64_t kMaxRoutedRows = 2'000'000'000;  // sent or received by one rank
inline constexpr int kMaxAlign = 4096;
inline constexpr uint64_t kMinWindowBytes = 2 * kMiB;
inline constexpr uint64_t kMaxWindowBytes = 4096 * kMiB;
inline constexpr uint64_t kMinWindowBytesPerRank = 64 * kKiB;  // across hosts

}  // namespace crossdock
