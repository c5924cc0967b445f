#pragma once

#include <cstdint>

namespace crossdock::gpu {

inline constexpr int kWarp = 32;
inline constexpr uint32_t kWholeWarp = UINT32_MAX;

// In a fixed order, so that floats give the same bits every time.
template <class T>
__device__ __forceinline__ T warp_sum(T value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  }
  return value;
}

}  // namespace crossdock::gpu
