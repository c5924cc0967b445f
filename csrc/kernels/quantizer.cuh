#pragma once

#include "algorithms/scales.h"
#include "kernels/movers.cuh"

namespace crossdock::gpu {

// Sixteen threads share a block of channels, and each writes eight bytes. `to` has room for whole vectors.
template <class Value>
__device__ __forceinline__ void quantize_staged(std::byte* to, std::byte* scales, const std::byte* staged,
                                                uint32_t channels, ScaleFormat format) {
  constexpr uint32_t kEach = 8;
  constexpr uint32_t kSharers = kBlockChannels / kEach;
  struct alignas(kVector) Share {
    std::array<Value, kEach> values;
  };
  // Every thread takes every turn, for the shuffles.
#pragma unroll 2
  for (uint32_t turn = 0; turn < channels; turn += kTeamThreads * kEach) {
    const uint32_t first = turn + (Stage::lane() * kEach);
    const Share share = reinterpret_cast<const Share*>(staged)[first / kEach];
    std::array<float, kEach> values;
    uint32_t largest = 0;
#pragma unroll
    for (uint32_t i = 0; i < kEach; ++i) {
      values[i] = first + i < channels ? Element<Value>::widen(share.values[i]) : 0;
      largest = greater(largest, __float_as_uint(values[i]) & INT32_MAX);
    }
#pragma unroll
    for (int distance = kSharers / 2; distance > 0; distance /= 2) {
      largest = greater(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
    }
    const BlockScale scale(largest, format);
    uint64_t packed = 0;
#pragma unroll
    for (uint32_t i = 0; i < kEach; i += 2) {
      const float2 pair{values[i] * scale.inverse, values[i + 1] * scale.inverse};
      packed |= uint64_t{__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3)} << (8 * i);
    }
    if (first < channels) {
      *reinterpret_cast<uint64_t*>(to + first) = packed;
      if (first % kBlockChannels == 0) {
        scale.store(scales, first / kBlockChannels);
      }
    }
  }
}

__device__ __forceinline__ void quantize(Stage& stage, std::byte* to, std::byte* scales,
                                         const std::byte* from, uint32_t channels, Quantizer quantizer) {
  // So that a turn reads nothing beyond the stage.
  static_assert(Stage::kBytes % (kTeamThreads * 8 * sizeof(float)) == 0);
  const uint32_t size = quantizer.input_bytes();
  const uint32_t step = Stage::kBytes / size;
#pragma unroll 1
  for (uint32_t done = 0; done < channels; done += step) {
    const uint32_t now = lesser(channels - done, step);
    const std::byte* source = from + (done * size);
    stage.vacate();
    stage.begin_load(1, now * size, is_aligned(source, kVector) && now * size % kVector == 0,
                     read_policy(Place::kTensor), [&](auto load) { load(0, source); });
    stage.end_load();
    with_row_summer(quantizer.dtype, [&](auto reducer) {
      quantize_staged<typename decltype(reducer)::Value>(
          to + done, scales + (done / kBlockChannels * quantizer.scale_bytes()), stage.data(), now,
          quantizer.format);
    });
  }
  Stage::sync();
}

}  // namespace crossdock::gpu
