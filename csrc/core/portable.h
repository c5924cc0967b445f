// What code shared by CPU threads and CUDA kernels needs from either compiler.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define CROSSDOCK_SHARED __host__ __device__ __forceinline__
#define CROSSDOCK_SHARED_COLD __host__ __device__ __noinline__
#else
#define CROSSDOCK_SHARED [[gnu::always_inline]] inline
#define CROSSDOCK_SHARED_COLD [[gnu::cold]]
#endif

#ifdef __CUDA_ARCH__
#define CROSSDOCK_UNROLL _Pragma("unroll")
#define CROSSDOCK_NO_UNROLL _Pragma("unroll 1")
#else
#define CROSSDOCK_UNROLL
#define CROSSDOCK_NO_UNROLL
#endif

namespace crossdock {

inline constexpr uint64_t kKiB = 1024;
inline constexpr uint64_t kMiB = 1024 * kKiB;

// Unlike std::min and std::max these take values, so kernels can pass them constants.
template <class T>
constexpr T lesser(T a, std::type_identity_t<T> b) {
  return b < a ? b : a;
}

template <class T>
constexpr T greater(T a, std::type_identity_t<T> b) {
  return a < b ? b : a;
}

template <class T>
constexpr T ceil_div(T value, std::type_identity_t<T> unit) {
  return (value + unit - 1) / unit;
}

template <class T>
constexpr T round_up(T value, std::type_identity_t<T> unit) {
  return ceil_div(value, unit) * unit;
}

template <class T>
constexpr T round_down(T value, std::type_identity_t<T> unit) {
  return value / unit * unit;
}

// The length of the part of [begin, begin + length) that lies below `end`.
constexpr uint32_t clipped(uint64_t begin, uint32_t length, uint64_t end) {
  return begin >= end ? 0 : static_cast<uint32_t>(lesser(end - begin, length));
}

CROSSDOCK_SHARED uint32_t count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return std::popcount(bits);
#endif
}

// Of bits that are not all zero.
CROSSDOCK_SHARED int highest_bit(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(static_cast<int>(bits));
#else
  return 31 - std::countl_zero(bits);
#endif
}

CROSSDOCK_SHARED bool is_aligned(const void* pointer, uintptr_t unit) {
  return reinterpret_cast<uintptr_t>(pointer) % unit == 0;
}

}  // namespace crossdock
