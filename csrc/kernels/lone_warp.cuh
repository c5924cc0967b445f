#pragma once

#include "core/atomics.h"
#include "kernels/executor_base.cuh"
#include "kernels/warp.cuh"

namespace crossdock::gpu {

// One warp as an executor, for words and packets.
class LoneWarp : public KernelExecutor {
 public:
  using KernelExecutor::KernelExecutor;

  __device__ static int lane() { return static_cast<int>(threadIdx.x % kWarp); }
  __device__ static constexpr int width() { return kWarp; }
  __device__ static void sync() { __syncwarp(); }

  __device__ static bool all(bool vote) {
    sync();
    return __all_sync(kWholeWarp, static_cast<int>(vote)) != 0;
  }

  __device__ static void signal_word(uint64_t& word, uint64_t value) {
    sync();
    if (lane() == 0) {
      store_flag(word, value);
    }
  }
};

}  // namespace crossdock::gpu
