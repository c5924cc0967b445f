#include "kernels/topology.h"

#include <algorithm>

#include "algorithms/executor.h"

namespace crossdock::gpu {
namespace {

int sharers(std::span<const Seat> seats, const Seat& seat) {
  return static_cast<int>(std::ranges::count(seats, seat.uuid, &Seat::uuid));
}

}  // namespace

int sm_budget(std::span<const Seat> seats, int rank) {
  // Enough to fill NVLink; more would only take SMs from the model.
  constexpr int kMostByDefault = 32;
  const Seat& seat = seats[rank];
  const int share = seat.sms / (kConcurrentOperations * sharers(seats, seat));
  return seat.wanted_sms > 0 ? lesser(seat.wanted_sms, seat.sms) : std::clamp(share, 1, kMostByDefault);
}

Geometry geometry_for(std::span<const Seat> seats, uint64_t window_bytes, bool in_host_memory,
                      const Settings& settings) {
  const auto ranks = static_cast<uint32_t>(seats.size());
  uint32_t sms = UINT32_MAX;
  uint32_t executors = UINT32_MAX;
  uint64_t cache_share = UINT32_MAX;
  bool take_turns = false;
  for (uint32_t rank = 0; rank < ranks; ++rank) {
    const Seat& seat = seats[rank];
    const int budget = sm_budget(seats, static_cast<int>(rank));
    sms = lesser(sms, budget);
    executors = lesser(executors, budget * seat.teams_per_sm);
    cache_share = lesser(cache_share, seat.cache_bytes / sharers(seats, seat));
    take_turns = take_turns || (sharers(seats, seat) > 1 && !seat.concurrent);
  }

  // A ring is read by many, so all of it should stay in L2. An inbox's lines are dropped once read,
  // so only its lead must, and more slots cost nothing and hide the credits' round trip.
  Allowance ring{.slot = kScratchBytes, .held = cache_share / 5, .lead = cache_share / 9};
  Allowance inboxes{.slot = kScratchBytes / 2, .held = cache_share * 2, .lead = cache_share / 3};
  // Ranks that take turns on a GPU pay milliseconds for each credit, and host memory is not cached.
  if (take_turns || in_host_memory) {
    ring.held = ring.lead = inboxes.held = inboxes.lead = window_bytes;
  }
  const uint32_t direct_total = (in_host_memory ? 32 : 512) * kKiB;
  const auto direct_bytes = lesser<uint32_t>(64 * kKiB, direct_total / greater(ranks - 1, 1));
  return {.layout = Layout(window_bytes, ranks, direct_bytes),
          .widest_row = kScratchBytes,
          .smallest_piece = 2 * kKiB,
          .ring = ring,
          .inboxes = inboxes,
          .max_depth = settings.max_depth != 0 ? settings.max_depth : UINT32_MAX,
          .executors = executors,
          .direct_executors = sms};
}

// A network's round trip is long and nothing stays in a cache, so lanes are as deep as the window allows.
Allowance far_lanes(uint64_t window_bytes) {
  return {.slot = 128 * kKiB, .held = window_bytes, .lead = window_bytes / 4};
}

}  // namespace crossdock::gpu
