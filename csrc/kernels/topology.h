// How the group's GPUs are shared, and the sizes that follow from it.
#pragma once

#include <span>

#include "algorithms/geometry.h"
#include "core/settings.h"

namespace crossdock::gpu {

// What a rank tells the others about its GPU and its wishes.
struct Seat {
  std::array<char, 16> uuid;
  int sms;
  int teams_per_sm;
  int cache_bytes;
  int wanted_sms;    // 0: no wish
  bool concurrent;   // MPS lets ranks on one GPU run at once
  bool peer_access;  // is allowed
};

// By default this many operations, of different groups, fit each GPU at once.
inline constexpr int kConcurrentOperations = 4;

int sm_budget(std::span<const Seat> seats, int rank);

Geometry geometry_for(std::span<const Seat> seats, uint64_t window_bytes, bool in_host_memory,
                      const Settings& settings);

// For Geometry::across_hosts.
Allowance far_lanes(uint64_t window_bytes);

}  // namespace crossdock::gpu
