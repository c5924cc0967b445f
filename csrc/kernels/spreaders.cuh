// The movers that read a row once and write it to one place or many.
#pragma once

#include "kernels/movers.cuh"

namespace crossdock::gpu {

__device__ __forceinline__ void copy(Stage& stage, std::byte* to, const std::byte* from, uint32_t bytes,
                                     Flow flow) {
  stage.vacate();
  if (bytes == 0) {
    return;
  }
  stage.begin_load(1, bytes, is_aligned(from, kVector) && bytes % kVector == 0, read_policy(flow.from),
                   [&](auto load) { load(0, from); });
  stage.end_load();
  if (flow.to != Place::kTensor || !stage.can_store_in_bulk() || !is_aligned(to, kVector)) {
    Stage::store_by_vectors(to, stage.data(), bytes, write_policy(flow.to));
  } else if (Stage::lane() == 0) {
    ptx::bulk_store(to, stage.data(), bytes, write_policy(flow.to));
  }
  if (flow.from == Place::kInbox) {
    discard(from, bytes);
  }
  Stage::sync();
}

__device__ __forceinline__ void fill(Span span, std::byte byte) {
  const auto head = lesser<uint64_t>(span.bytes, -reinterpret_cast<uintptr_t>(span.data) % kVector);
  const uint64_t tail = head + round_down(span.bytes - head, kVector);
  const uint32_t word = static_cast<uint32_t>(byte) * 0x01010101U;
  Stage::sync();
  for (uint64_t at = head + (Stage::lane() * kVector); at < tail; at += kTeamThreads * kVector) {
    ptx::store(span.data + at, {word, word, word, word}, write_policy(Place::kTensor));
  }
  const auto lane = static_cast<uint64_t>(Stage::lane());
  if (const uint64_t edge = lane < head ? lane : tail + lane - head; edge < span.bytes) {
    span.data[edge] = byte;
  }
  Stage::sync();
}

// Stages the rows that have links, from a ring, and returns their pitch.
__device__ __forceinline__ uint32_t stage_rows(Stage& stage, Shape shape) {
  const Batch& batch = stage.memory().batch;
  const uint32_t pitch = round_up(shape.bytes, kVector);
  stage.vacate();
  const int row = Stage::lane() % kWarp;
  const uint32_t wanted = __ballot_sync(kWholeWarp, row < shape.rows && batch.count[row] > 0);
  if (wanted != 0) {
    stage.begin_load(__popc(wanted), shape.bytes, shape.aligned && shape.bytes > 0, read_policy(Place::kRing),
                     [&](auto load) {
#pragma unroll 1
                       for (uint32_t left = wanted; left != 0; left &= left - 1) {
                         const int next = __ffs(static_cast<int>(left)) - 1;
                         load(next * pitch, batch.row[next]);
                       }
                     });
    stage.end_load();
  }
  return pitch;
}

__device__ __forceinline__ void fan_out(Stage& stage, Shape shape) {
  const Batch& batch = stage.memory().batch;
  const uint32_t pitch = stage_rows(stage, shape);
  const uint64_t policy = write_policy(Place::kTensor);
  if (!stage.can_store_in_bulk()) {
    for_links(batch, shape.fan, 0, shape.rows, [&](int row, int link) {
      Stage::store_by_vectors(batch.link[link], stage.data() + (row * pitch), shape.bytes, policy);
    });
  } else if (Stage::lane() == 0) {
    for_links(batch, shape.fan, 0, shape.rows, [&](int row, int link) {
      ptx::bulk_store(batch.link[link], stage.data() + (row * pitch), shape.bytes, policy);
    });
  }
  Stage::sync();
}

// One warp scales a staged row into `to`, and returns each thread's share of its dot product with
// `partner`, which may be null.
template <class Reducer, bool kAligned>
__device__ __forceinline__ float scale_row(std::byte* to, const std::byte* staged, const std::byte* partner,
                                           uint32_t bytes, float weight) {
  // More would cost more in the instruction cache than it hides in latency.
  constexpr int kInFlight = 4;
  constexpr uint32_t kStep = kWarp * kVector;
  float dot = 0;
#pragma unroll 1
  for (uint32_t first = Stage::lane() % kWarp * kVector; first < bytes; first += kInFlight * kStep) {
    std::array<uint4, kInFlight> partners{};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (const uint32_t at = first + (i * kStep); partner != nullptr && at < bytes) {
        partners[i] = kAligned ? __ldcs(reinterpret_cast<const uint4*>(partner + at))
                               : load_misaligned(partner + at, lesser(bytes - at, kVector));
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t at = first + (i * kStep);
      if (at >= bytes) {
        break;
      }
      const uint4 vector = *reinterpret_cast<const uint4*>(staged + at);
      dot += Accumulator<Reducer>::dot(vector, partners[i]);
      store_vector(to + at, Accumulator<Reducer>(vector, weight).rounded(), bytes - at, kAligned,
                   write_policy(Place::kTensor));
    }
  }
  return dot;
}

// Warps take turns at the links.
template <class Reducer>
__device__ __forceinline__ void scale_and_dot(Stage& stage, Shape shape, const Scaling& scaling) {
  const Batch& batch = stage.memory().batch;
  const uint32_t pitch = stage_rows(stage, shape);
  uint32_t turn = Stage::lane() / kWarp;
  for_links(batch, shape.fan, 0, shape.rows, [&](int row, int link) {
    if (turn++ % (kTeamThreads / kWarp) != 0) {
      return;
    }
    const int32_t index = batch.index[link];
    const std::byte* partner = scaling.dots != nullptr ? scaling.partners + (index * scaling.pitch) : nullptr;
    const std::byte* staged = stage.data() + (row * pitch);
    const float weight = scaling.weights[index];
    const float dot = warp_sum(
        shape.aligned ? scale_row<Reducer, true>(batch.link[link], staged, partner, shape.bytes, weight)
                      : scale_row<Reducer, false>(batch.link[link], staged, partner, shape.bytes, weight));
    if (scaling.dots != nullptr && Stage::lane() % kWarp == 0) {
      scaling.dots[index] = dot;
    }
  });
  Stage::sync();
}

}  // namespace crossdock::gpu
