#pragma once

#include "algorithms/open.h"
#include "core/atomics.h"
#include "kernels/ptx.cuh"

namespace crossdock::gpu {

template <class Algorithm>
inline constexpr bool kCounts = false;
template <class Router, class Pass>
inline constexpr bool kCounts<Routed<Router, Pass>> = true;

// What a failed kernel does last, with every thread of a block. A host thread watches `status`.
template <class Algorithm>
__device__ __noinline__ void end_in_failure(const Context& context, const Algorithm& job, Status& status) {
  // The host ends the process within milliseconds. This is for a host that cannot.
  constexpr uint64_t kLongestHoldNanoseconds = 60'000'000'000;
  if (context.ending == Ending::kPoison) {
    // All ones is NaN in every floating-point type.
    job.for_each_result(context, [](Span span) {
      for (uint64_t at = threadIdx.x; at < span.bytes; at += blockDim.x) {
        span.data[at] = std::byte{0xff};
      }
    });
    if constexpr (kCounts<Algorithm>) {
      job.for_each_count(context, [](auto& count) { count = 0; });
    }
  } else if (context.ending == Ending::kHold && threadIdx.x == 0) {
    store_flag(status.holding, 1);
    for (const uint64_t since = ptx::nanoseconds(); ptx::nanoseconds() - since < kLongestHoldNanoseconds;) {
      __nanosleep(1'000'000);
    }
    __trap();
  }
}

}  // namespace crossdock::gpu
