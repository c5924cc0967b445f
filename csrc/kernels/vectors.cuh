// Sixteen bytes at a time: access at any alignment, and arithmetic.
#pragma once

#include "algorithms/executor.h"
#include "kernels/ptx.cuh"

namespace crossdock::gpu {

inline constexpr uint32_t kVector = kVectorBytes;
inline constexpr uint32_t kSector = 32;

// Up to sixteen bytes, and zeros after them. Reads aligned words, the first of which may begin before
// `from`, and shifts them into place.
inline __device__ __noinline__ uint4 load_misaligned(const std::byte* from, uint32_t bytes) {
  const uint32_t skew = reinterpret_cast<uintptr_t>(from) % 4;
  const auto* first = reinterpret_cast<const uint32_t*>(from - skew);
  const uint32_t whole_words = (skew + bytes) / 4;
  const uint32_t left = (skew + bytes) % 4;
  const auto* rest = reinterpret_cast<const uint8_t*>(first + whole_words);
  const uint32_t last = (left >= 2 ? *reinterpret_cast<const uint16_t*>(rest) : 0) |
                        (left % 2 == 1 ? uint32_t{rest[left - 1]} << (8 * (left - 1)) : 0);
  std::array<uint32_t, 5> words;
#pragma unroll
  for (uint32_t i = 0; i < words.size(); ++i) {
    words[i] = i < whole_words ? first[i] : (i == whole_words ? last : 0);
  }
  auto word = [&](uint32_t i) { return __funnelshift_r(words[i], words[i + 1], 8 * skew); };
  return {word(0), word(1), word(2), word(3)};
}

template <class Unit>
__device__ __forceinline__ void store_units(std::byte* to, uint4 value, uint32_t bytes) {
  const auto units = std::bit_cast<std::array<Unit, kVector / sizeof(Unit)>>(value);
#pragma unroll
  for (uint32_t i = 0; i < units.size(); ++i) {
    if (i * sizeof(Unit) < bytes) {
      reinterpret_cast<Unit*>(to)[i] = units[i];
    }
  }
}

inline __device__ __noinline__ void store_misaligned(std::byte* to, uint4 value, uint32_t bytes) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(to) | bytes;
  if (bits % kVector == 0) {
    *reinterpret_cast<uint4*>(to) = value;
  } else if (bits % 8 == 0) {
    store_units<uint64_t>(to, value, bytes);
  } else if (bits % 4 == 0) {
    store_units<uint32_t>(to, value, bytes);
  } else if (bits % 2 == 0) {
    store_units<uint16_t>(to, value, bytes);
  } else {
    store_units<uint8_t>(to, value, bytes);
  }
}

// `aligned`: the caller knows that this is a whole, aligned vector.
__device__ __forceinline__ void store_vector(std::byte* to, uint4 value, uint32_t bytes, bool aligned,
                                             uint64_t policy) {
  if (aligned) {
    ptx::store(to, value, policy);
  } else {
    store_misaligned(to, value, lesser(bytes, kVector));
  }
}

// A vector's elements in a Reducer's wide type.
template <class Reducer>
class Accumulator {
 public:
  using Value = Reducer::Value;
  using Wide = Reducer::Wide;
  static constexpr int kCount = kVector / sizeof(Value);

  Accumulator() = default;
  __device__ __forceinline__ Accumulator(uint4 first, float weight) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums_[i] = Reducer::start(element(first, i), weight);
    }
  }

  __device__ __forceinline__ void fold(uint4 next, float weight) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums_[i] = Reducer::fold(sums_[i], element(next, i), weight);
    }
  }

  __device__ __forceinline__ void divide(int count) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums_[i] /= static_cast<Wide>(count);
    }
  }

  [[nodiscard]] __device__ __forceinline__ uint4 rounded() const {
    // Converting two at a time is several times faster than one.
    if constexpr (std::is_same_v<Value, BFloat16> || std::is_same_v<Value, Float16>) {
      return {pair(0), pair(2), pair(4), pair(6)};
    } else {
      std::array<Value, kCount> values;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        values[i] = Element<Value>::narrow(sums_[i]);
      }
      return std::bit_cast<uint4>(values);
    }
  }

  [[nodiscard]] __device__ __forceinline__ static float dot(uint4 a, uint4 b) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sum += element(a, i) * element(b, i);
    }
    return sum;
  }

 private:
  __device__ __forceinline__ static Wide element(uint4 vector, int i) {
    if constexpr (std::is_same_v<Value, BFloat16>) {
      // One instruction for either half of a word.
      const uint32_t word = std::bit_cast<std::array<uint32_t, 4>>(vector)[i / 2];
      return std::bit_cast<float>(i % 2 == 0 ? word << 16 : word & 0xffff0000);
    } else {
      return Element<Value>::widen(std::bit_cast<std::array<Value, kCount>>(vector)[i]);
    }
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t pair(int i) const {
    if constexpr (std::is_same_v<Value, BFloat16>) {
      return std::bit_cast<uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(sums_[i], sums_[i + 1])));
    } else {
      return std::bit_cast<uint32_t>(__half2_raw(__floats2half2_rn(sums_[i], sums_[i + 1])));
    }
  }

  std::array<Wide, kCount> sums_;
};

// Inputs that lie `pitch` bytes apart in shared memory.
struct Staged {
  const std::byte* first;
  int count;  // at least one
  uint32_t pitch;
  const float* weights;  // or null
  int divisor = 0;       // zero: none
};

// Reduces kAtOnce vectors of each input, `step` bytes apart. More at once hide each other's latency.
template <class Reducer, int kAtOnce = 1, int kUnrolled = 1>
__device__ __forceinline__ std::array<uint4, kAtOnce> reduce_vectors(Staged inputs, uint32_t step = 0) {
  auto vector = [&](int input, int i) {
    return *reinterpret_cast<const uint4*>(inputs.first + (input * inputs.pitch) + (i * step));
  };
  auto weight = [&](int input) { return inputs.weights != nullptr ? inputs.weights[input] : 1.0F; };
  std::array<Accumulator<Reducer>, kAtOnce> sums;
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) {
    sums[i] = {vector(0, i), weight(0)};
  }
#pragma unroll kUnrolled
  for (int input = 1; input < inputs.count; ++input) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      sums[i].fold(vector(input, i), weight(input));
    }
  }
  std::array<uint4, kAtOnce> results;
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) {
    if (inputs.divisor != 0) {
      sums[i].divide(inputs.divisor);
    }
    results[i] = sums[i].rounded();
  }
  return results;
}

// One vector of any reduction.
__device__ __forceinline__ uint4 reduce_vector(Staged inputs, Reduction reduction) {
  inputs.divisor = reduction.divisor_for(inputs.count);
  uint4 result;
  with_reducer(reduction, [&](auto reducer) { result = reduce_vectors<decltype(reducer)>(inputs)[0]; });
  return result;
}

}  // namespace crossdock::gpu
