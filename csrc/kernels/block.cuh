#pragma once

#include "algorithms/direct.h"
#include "kernels/executor_base.cuh"
#include "kernels/vectors.cuh"
#include "kernels/warp.cuh"

namespace crossdock::gpu {

struct BlockMemory {
  alignas(kVector) std::array<std::byte, Direct::kTaskBytes> scratch;
  uint32_t first_ticket;
  std::array<uint32_t, 2> tickets;
};

// All but the last warp of a block as one executor, for the direct algorithm, which needs no movers and no
// fences.
class Block : public KernelExecutor {
 public:
  static constexpr int kMostThreads = 512;

  __device__ Block(const Context& context, uint64_t sequence, BlockMemory& memory)
      : KernelExecutor(context, sequence), memory_(memory) {}

  __device__ static int lane() { return static_cast<int>(threadIdx.x); }
  __device__ static int width() { return static_cast<int>(blockDim.x) - kWarp; }
  __device__ static void sync() { ptx::barrier(1, width()); }
  __device__ static bool all(bool vote) { return ptx::barrier_all(1, width(), vote); }
  __device__ std::byte* scratch() { return memory_.scratch.data(); }

  // A lone block shares its tickets with nobody.
  __device__ static uint32_t first_ticket(const Context& context) {
    return gridDim.x == 1 ? 0 : add_relaxed(context.progress->next_ticket, 1);
  }

  // The next after the block's first.
  __device__ uint32_t claim() {
    if (gridDim.x == 1) {
      return ++claims_;
    }
    uint32_t& ticket = memory_.tickets[++claims_ % 2];
    if (lane() == 0) {
      ticket = add_relaxed(context.progress->next_ticket, 1);
    }
    sync();
    return ticket;
  }

  __device__ void reduce_scratch(std::byte* to, int count, uint32_t pitch, uint32_t bytes,
                                 Reduction reduction) {
    for (uint32_t at = lane() * kVector; at < bytes; at += width() * kVector) {
      const Staged inputs{scratch() + at, count, pitch, nullptr};
      uint4 result;
      if (is_row_sum(reduction)) {
        with_row_summer(reduction.dtype,
                        [&](auto reducer) { result = reduce_vectors<decltype(reducer), 1, 4>(inputs)[0]; });
      } else {
        result = reduce_rarely(inputs, reduction);
      }
      store_vector(to + at, result, bytes - at, bytes - at >= kVector && is_aligned(to, kVector),
                   ptx::evict_normal());
    }
    sync();
  }

 private:
  __device__ __noinline__ static uint4 reduce_rarely(Staged inputs, Reduction reduction) {
    return reduce_vector(inputs, reduction);
  }

  BlockMemory& memory_;
  uint32_t claims_ = 0;
};

}  // namespace crossdock::gpu
