#include "cpu/movers.h"

#include <array>
#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

// The sanitizers' runtimes are not yet up when the loader chooses among clones.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define CROSSDOCK_VECTORISED [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#else
#define CROSSDOCK_VECTORISED
#endif

namespace crossdock::cpu {
namespace {

// Elements per pass over the inputs. So few that their sums stay in registers, and that the inputs' cache
// misses overlap.
constexpr size_t kBlock = 128;

template <class Reducer>
[[gnu::always_inline]] inline void reduce_block(std::byte* to, std::span<std::byte* const> inputs,
                                                const float* weights, int divisor, size_t first,
                                                size_t count) {
  using Value = Reducer::Value;
  using Wide = Reducer::Wide;
  std::array<Wide, kBlock> sums;
  const Value* values = reinterpret_cast<const Value*>(inputs[0]) + first;
  float weight = weights != nullptr ? weights[0] : 1;
  for (size_t i = 0; i < count; ++i) {
    sums[i] = Reducer::start(Element<Value>::widen(values[i]), weight);
  }
  for (size_t input = 1; input < inputs.size(); ++input) {
    values = reinterpret_cast<const Value*>(inputs[input]) + first;
    weight = weights != nullptr ? weights[input] : 1;
    for (size_t i = 0; i < count; ++i) {
      sums[i] = Reducer::fold(sums[i], Element<Value>::widen(values[i]), weight);
    }
  }
  if (divisor != 0) {
    for (size_t i = 0; i < count; ++i) {
      sums[i] /= static_cast<Wide>(divisor);
    }
  }
  Value* results = reinterpret_cast<Value*>(to) + first;
  for (size_t i = 0; i < count; ++i) {
    results[i] = Element<Value>::narrow(sums[i]);
  }
}

template <class Reducer>
CROSSDOCK_VECTORISED void reduce_as(std::byte* to, std::span<std::byte* const> inputs, const float* weights,
                                    size_t bytes, int divisor) {
  const size_t elements = bytes / sizeof(typename Reducer::Value);
  size_t first = 0;
  for (; first + kBlock <= elements; first += kBlock) {
    reduce_block<Reducer>(to, inputs, weights, divisor, first, kBlock);
  }
  reduce_block<Reducer>(to, inputs, weights, divisor, first, elements - first);
}

template <class Value>
CROSSDOCK_VECTORISED float dot_as(const Value* a, const Value* b, size_t elements) {
  constexpr size_t kLanes = 64;
  std::array<float, kLanes> sums{};
  for (size_t first = 0; first < elements; first += kLanes) {
    const size_t count = lesser(kLanes, elements - first);
    for (size_t i = 0; i < count; ++i) {
      sums[i] += Element<Value>::widen(a[first + i]) * Element<Value>::widen(b[first + i]);
    }
  }
  for (size_t half = kLanes / 2; half > 0; half /= 2) {
    for (size_t i = 0; i < half; ++i) {
      sums[i] += sums[i + half];
    }
  }
  return sums[0];
}

template <class Value>
CROSSDOCK_VECTORISED void quantize_as(Float8E4M3* to, std::byte* scales, const Value* from, size_t channels,
                                      ScaleFormat format) {
  alignas(64) std::array<float, kBlockChannels> values;
  for (size_t first = 0; first < channels; first += kBlockChannels) {
    const auto count = lesser<size_t>(kBlockChannels, channels - first);
    int32_t largest = 0;
    for (size_t i = 0; i < count; ++i) {
      values[i] = Element<Value>::widen(from[first + i]);
      largest = greater(largest, std::bit_cast<int32_t>(values[i]) & INT32_MAX);
    }
    const BlockScale scale(largest, format);
    scale.store(scales, first / kBlockChannels);
    for (size_t i = 0; i < count; ++i) {
      to[first + i] = Element<Float8E4M3>::narrow(values[i] * scale.inverse);
    }
  }
}

}  // namespace

void quantize(std::byte* to, std::byte* scales, const std::byte* from, size_t channels, Quantizer quantizer) {
  with_row_summer(quantizer.dtype, [&](auto reducer) {
    using Value = decltype(reducer)::Value;
    quantize_as(reinterpret_cast<Float8E4M3*>(to), scales, reinterpret_cast<const Value*>(from), channels,
                quantizer.format);
  });
}

void stream(std::byte* to, const std::byte* from, size_t bytes) {
  size_t done = 0;
#ifdef __x86_64__
  constexpr size_t kLine = 64;
  done = lesser(-reinterpret_cast<uintptr_t>(to) % kLine, bytes);
  std::memcpy(to, from, done);
  for (; done + kLine <= bytes; done += kLine) {
    for (size_t at = done; at < done + kLine; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    }
  }
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

void finish_streaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

void reduce(std::byte* to, std::span<std::byte* const> inputs, const float* weights, size_t bytes,
            Reduction reduction) {
  if (inputs.empty()) {
    std::memset(to, 0, bytes);
    return;
  }
  with_reducer(reduction, [&](auto reducer) {
    reduce_as<decltype(reducer)>(to, inputs, weights, bytes,
                                 reduction.divisor_for(static_cast<int>(inputs.size())));
  });
}

float dot(const std::byte* a, const std::byte* b, size_t bytes, DType dtype) {
  float result = 0;
  with_row_summer(dtype, [&](auto reducer) {
    using Value = decltype(reducer)::Value;
    result =
        dot_as(reinterpret_cast<const Value*>(a), reinterpret_cast<const Value*>(b), bytes / sizeof(Value));
  });
  return result;
}

}  // namespace crossdock::cpu
