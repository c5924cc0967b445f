// Element types, and the wider types in which they are accumulated.
#pragma once

#include <bit>

#include "core/portable.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

namespace crossdock {

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

// e4m3fn has no infinity, and saturates. e5m2 is the upper half of a float16.
template <int kFractionBits>
struct Float8 {
  uint8_t bits;
};

using Float8E4M3 = Float8<3>;
using Float8E5M2 = Float8<2>;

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

template <int kFractionBits>
struct Element<Float8<kFractionBits>> {
  using Wide = float;

  CROSSDOCK_SHARED static float widen(Float8<kFractionBits> value) {
    if constexpr (kHasInfinity) {
      return Element<Float16>::widen({static_cast<uint16_t>(value.bits << 8)});
    } else {
#ifdef __CUDA_ARCH__
      return __half2float(__nv_cvt_fp8_to_halfraw(value.bits, __NV_E4M3));
#else
      // As a float16 its exponent has a bias that is larger by eight.
      const int32_t size = value.bits & kNan;
      const int32_t half = ((value.bits & 0x80) << 8) | (size == kNan ? 0x7e00 : size << 7);
      return Element<Float16>::widen({static_cast<uint16_t>(half)}) * 0x1p8F;
#endif
    }
  }

  CROSSDOCK_SHARED static Float8<kFractionBits> narrow(float value) {
#ifdef __CUDA_ARCH__
    const uint8_t finite = __nv_cvt_float_to_fp8(value, __NV_SATFINITE, kHasInfinity ? __NV_E5M2 : __NV_E4M3);
    // Infinity follows the largest number, and begins half a step above it.
    return {static_cast<uint8_t>(finite + (kHasInfinity && fabsf(value) >= 61440 ? 1 : 0))};
#else
    constexpr int kDropped = 23 - kFractionBits;
    constexpr int32_t kRebase = (127 - (kHasInfinity ? 15 : 7)) << 23;
    constexpr int32_t kAnchor = kRebase + ((kDropped + 1) << 23);
    const auto bits = std::bit_cast<int32_t>(value);
    const int32_t size = bits & INT32_MAX;
    // As for float16.
    const int32_t subnormal =
        std::bit_cast<int32_t>(std::bit_cast<float>(size) + std::bit_cast<float>(kAnchor)) - kAnchor;
    const int32_t normal = (size - kRebase + (1 << (kDropped - 1)) - 1 + (size >> kDropped & 1)) >> kDropped;
    const int32_t finite =
        size < kRebase + (1 << 23) ? subnormal : lesser(normal, kHasInfinity ? 0x7c : 0x7e);
    return {static_cast<uint8_t>((bits >> 24 & 0x80) | (size > 0x7f800000 ? kNan : finite))};
#endif
  }

 private:
  static constexpr bool kHasInfinity = kFractionBits == 2;
  static constexpr int32_t kNan = 0x7f;
};

}  // namespace crossdock
