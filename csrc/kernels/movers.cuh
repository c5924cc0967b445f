// What the GPU's data movers share. algorithms/executor.h describes the movers.
#pragma once

#include "kernels/stage.cuh"

namespace crossdock::gpu {

// Only a ring is read twice. Tensors pass through once, and must not push the windows out of L2.
__device__ __forceinline__ uint64_t read_policy(Place place) {
  return place == Place::kRing ? ptx::evict_normal() : ptx::evict_first();
}

__device__ __forceinline__ uint64_t write_policy(Place place) {
  if (place == Place::kInbox) {
    return ptx::evict_last();
  }
  return place == Place::kRing ? ptx::evict_normal() : ptx::evict_first();
}

// Drops the whole lines of a range from L2, which would otherwise keep them and then write them back.
__device__ __forceinline__ void discard(const std::byte* data, uint32_t bytes) {
  const uint32_t skipped = -reinterpret_cast<uintptr_t>(data) % Layout::kLine;
#pragma unroll 1
  for (uint32_t at = skipped + (Stage::lane() * Layout::kLine); at + Layout::kLine <= bytes;
       at += kTeamThreads * Layout::kLine) {
    ptx::discard_line(data + at);
  }
}

// Calls `visit(row, link)` for each link of some rows, in order.
template <class Visit>
__device__ __forceinline__ void for_links(const Batch& batch, int fan, int first_row, int end_row,
                                          Visit visit) {
#pragma unroll 1
  for (int row = first_row; row < end_row; ++row) {
    const int end = (row * fan) + batch.count[row];
#pragma unroll 1
    for (int link = row * fan; link < end; ++link) {
      visit(row, link);
    }
  }
}

}  // namespace crossdock::gpu
