// A system-scope fence stalls its thread for microseconds, and an SM runs one at a time. So teams
// hand their flags to one warp, which fences once for all that are pending.
#pragma once

#include "algorithms/executor.h"
#include "core/atomics.h"
#include "kernels/warp.cuh"

namespace crossdock::gpu {

template <class T>
using BlockRef = cuda::atomic_ref<T, cuda::thread_scope_block>;

class Signaller {
 public:
  static constexpr int kBoxesPerTeam = 4;

  // Every thread of the block, before its first barrier.
  __device__ void reset() {
    if (threadIdx.x < kWarp) {
      boxes_[threadIdx.x].count = 0;
    }
    if (threadIdx.x == 0) {
      teams_done_ = 0;
    }
  }

  // One thread of a team, after a team barrier. `turn` counts the team's posts. `flag` is the one in the
  // first half of the first window.
  __device__ __forceinline__ void post(int team, uint32_t turn, Peers peers, std::byte* flag,
                                       uint64_t value) {
    Box& box = boxes_[(team * kBoxesPerTeam) + (turn % kBoxesPerTeam)];
    // Needs no deadline: the signaller waits for nobody.
    while (BlockRef<uint32_t>(box.count).load(cuda::memory_order_acquire) != 0) {
    }
    box.value = value;
    box.flag = flag;
    box.first = peers.first;
    BlockRef<uint32_t>(box.count).store(peers.count, cuda::memory_order_release);
  }

  __device__ void finish_team() { BlockRef<int>(teams_done_).fetch_add(1, cuda::memory_order_release); }

  // The signalling warp, until all teams have finished. Each lane serves one box.
  __device__ void serve(const ExecutorBase& ex, int teams) {
    Box& box = boxes_[threadIdx.x % kWarp];
    for (;;) {
      const bool finished = BlockRef<int>(teams_done_).load(cuda::memory_order_acquire) == teams;
      const uint32_t count = BlockRef<uint32_t>(box.count).load(cuda::memory_order_acquire);
      if (!__any_sync(kWholeWarp, count != 0)) {
        if (__all_sync(kWholeWarp, finished)) {
          return;
        }
        __nanosleep(kIdleNanoseconds);
        continue;
      }
      cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_system);
      if (count != 0) {
        const Peers peers{box.first, static_cast<int>(count)};
#pragma unroll 1
        for (int i = 0; i < peers.count; ++i) {
          const uint64_t half = ex.context.layout.half(peers.at(i, ex.ranks()), ex.sequence);
          store_word(*reinterpret_cast<uint64_t*>(box.flag + half), box.value);
        }
        BlockRef<uint32_t>(box.count).store(0, cuda::memory_order_release);
      }
    }
  }

 private:
  static constexpr uint32_t kIdleNanoseconds = 32;

  struct Box {
    uint64_t value;
    std::byte* flag;
    int first;
    uint32_t count;  // zero: empty
  };

  std::array<Box, kWarp> boxes_;
  int teams_done_;
};

}  // namespace crossdock::gpu
