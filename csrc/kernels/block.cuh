#pragma once

#include "algorithms/direct.h"
#include "kernels/executor_base.cuh"
#include "kernels/vectors.cuh"

namespace crossdock::gpu {

struct BlockMemory {
  alignas(kVector) std::array<std::byte, Direct::kTaskBytes> scratch;
  std::array<uint32_t, 2> tickets;
};

// A whole block as one executor, for the direct algorithm, which needs no movers and no fences.
class Block : public KernelExecutor {
 public:
  static constexpr int kMostThreads = 512;

  // `first_ticket` is thread 0's.
  __device__ Block(const Context& context, uint64_t sequence, BlockMemory& memory, uint32_t first_ticket)
      : KernelExecutor(context, sequence), memory_(memory), first_ticket_(first_ticket) {}

  __device__ static int lane() { return static_cast<int>(threadIdx.x); }
  __device__ static int width() { return static_cast<int>(blockDim.x); }
  __device__ static void sync() { __syncthreads(); }
  __device__ static bool all(bool vote) { return __syncthreads_and(static_cast<int>(vote)) != 0; }
  __device__ std::byte* scratch() { return memory_.scratch.data(); }

  // A lone block shares its tickets with nobody.
  __device__ static uint32_t take_ticket(const Context& context, uint32_t claims) {
    return gridDim.x == 1 ? claims : add_relaxed(context.progress->next_ticket, 1);
  }

  __device__ uint32_t claim() {
    uint32_t& ticket = memory_.tickets[claims_ % 2];
    if (lane() == 0) {
      ticket = claims_ == 0 ? first_ticket_ : take_ticket(context, claims_);
    }
    ++claims_;
    sync();
    return ticket;
  }

  __device__ void reduce_scratch(std::byte* to, int count, uint32_t pitch, uint32_t bytes,
                                 Reduction reduction) {
    for (uint32_t at = lane() * kVector; at < bytes; at += width() * kVector) {
      const uint4 result = reduce_vector({scratch() + at, count, pitch, nullptr}, reduction);
      store_vector(to + at, result, bytes - at, bytes - at >= kVector && is_aligned(to, kVector),
                   ptx::evict_normal());
    }
    sync();
  }

 private:
  BlockMemory& memory_;
  uint32_t first_ticket_;
  uint32_t claims_ = 0;
};

}  // namespace crossdock::gpu
