#pragma once

#include "algorithms/executor.h"
#include "kernels/ptx.cuh"

namespace crossdock::gpu {

class PollBackoff {
 public:
  // Returns true now and then: looking for failures reads host memory.
  __device__ __forceinline__ bool pause() {
    if (++polls_ > kEagerPolls) {
      __nanosleep(kSleepNanoseconds);
    }
    return polls_ % kEagerPolls == 0;
  }

 private:
  static constexpr uint32_t kEagerPolls = 1024;
  static constexpr uint32_t kSleepNanoseconds = 256;

  uint32_t polls_ = 0;
};

// What both kinds of GPU executor share. algorithms/executor.h describes the methods.
class KernelExecutor : public ExecutorBase {
 public:
  __device__ KernelExecutor(const Context& context, uint64_t sequence)
      : ExecutorBase(context, sequence, now()) {}

  __device__ static uint64_t now() { return ptx::nanoseconds(); }
  __device__ static PollBackoff backoff() { return {}; }
  __device__ static void wake_proxy() {}
};

}  // namespace crossdock::gpu
