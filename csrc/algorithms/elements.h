// Element types, and the wider types in which they are accumulated.
#pragma once

#include <bit>

#include "core/portable.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace crossdock {

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

template <class T>
struct Element {
  using Wide = std::conditional_t<std::is_floating_point_v<T>, T,
                                  std::conditional_t<(sizeof(T) < 4), int32_t, int64_t>>;
  CROSSDOCK_SHARED static Wide widen(T value) { return static_cast<Wide>(value); }
  CROSSDOCK_SHARED static T narrow(Wide value) { return static_cast<T>(value); }
};

// The host's conversions have no branch that a compiler cannot turn into a vector select.
template <>
struct Element<BFloat16> {
  using Wide = float;

  CROSSDOCK_SHARED static float widen(BFloat16 value) {
    return std::bit_cast<float>(uint32_t{value.bits} << 16);
  }

  CROSSDOCK_SHARED static BFloat16 narrow(float value) {
#ifdef __CUDA_ARCH__
    return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return {static_cast<uint16_t>(value == value ? nearest_even : 0x7fc0)};
#endif
  }
};

template <>
struct Element<Float16> {
  using Wide = float;

  CROSSDOCK_SHARED static float widen(Float16 value) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(value.bits));
#else
    const int32_t size = value.bits & 0x7fff;
    const auto subnormal = std::bit_cast<int32_t>(static_cast<float>(size) * 0x1p-24F);
    const int32_t rebased = (size << 13) + (size >= kInfinity ? 2 * kRebase : kRebase);
    const auto sign = static_cast<int32_t>(static_cast<uint32_t>(value.bits & 0x8000) << 16);
    return std::bit_cast<float>(sign | (size < 0x400 ? subnormal : rebased));
#endif
  }

  CROSSDOCK_SHARED static Float16 narrow(float value) {
#ifdef __CUDA_ARCH__
    return {__half_as_ushort(__float2half_rn(value))};
#else
    const auto bits = std::bit_cast<int32_t>(value);
    const int32_t size = bits & INT32_MAX;
    // Adding 0.5 leaves a subnormal's rounded bits at the bottom of the sum.
    const int32_t subnormal = std::bit_cast<int32_t>(std::bit_cast<float>(size) + 0.5F) - 0x3f000000;
    const int32_t normal = (size - kRebase + 0xfff + (size >> 13 & 1)) >> 13;
    const int32_t finite = size < 0x38800000 ? subnormal : lesser(normal, kInfinity);
    return {static_cast<uint16_t>((bits >> 16 & 0x8000) | (size > 0x7f800000 ? 0x7e00 : finite))};
#endif
  }

 private:
  static constexpr int32_t kInfinity = 0x7c00;
  static constexpr int32_t kRebase = (127 - 15) << 23;
};

}  // namespace crossdock
