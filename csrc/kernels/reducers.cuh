// The movers that make one row from many. They stage as many inputs as fit at a time.
#pragma once

#include "kernels/movers.cuh"

namespace crossdock::gpu {

// The most columns of `bytes` that `inputs` rows can stage.
__device__ __forceinline__ uint32_t tile_for(uint32_t bytes, int inputs) {
  const uint32_t padded = round_up(bytes, kVector);
  if (padded * inputs <= Stage::kBytes) {
    return padded;
  }
  constexpr uint32_t kSectors = Stage::kBytes / kSector;
  // Exact for such small numbers, and far shorter than an integer division.
  const uint32_t widest = kSector * static_cast<uint32_t>(__fdividef(kSectors + 0.5F, inputs));
  return widest >= 8 * Layout::kLine ? round_down(widest, Layout::kLine) : widest;
}

// Consecutive rows whose links are staged together, packed.
struct RowGroup {
  int first;
  int end;
  int links;

  // As many whole rows from `first` on as fit the stage, and at least one.
  __device__ __forceinline__ RowGroup(const Batch& batch, Shape shape, int first)
      : first(first), end(first + 1), links(batch.count[first]) {
    const uint32_t padded = round_up(shape.bytes, kVector);
#pragma unroll 1
    while (end < shape.rows && (links + batch.count[end]) * padded <= Stage::kBytes) {
      links += batch.count[end++];
    }
  }
};

// Vectors of any reduction.
struct AnyReducer {
  static constexpr int kAtOnce = 1;
  Reduction reduction;

  __device__ __forceinline__ std::array<uint4, kAtOnce> operator()(Staged inputs) const {
    return {reduce_vector(inputs, reduction)};
  }
};

// Vectors of a sum whose type is known, which is worth unrolling.
template <class Reducer>
struct RowSummer {
  static constexpr int kAtOnce = 2;

  __device__ __forceinline__ std::array<uint4, kAtOnce> operator()(Staged inputs) const {
    return reduce_vectors<Reducer, kAtOnce>(inputs, kWarp * kVector);
  }
};

// Some columns of a group's rows, from the stage. Warps take turns at segments, and carry on from one
// row into the next, so that narrow rows keep them all busy.
template <class Reduce>
__device__ __forceinline__ void reduce_staged(Stage& stage, Shape shape, RowGroup group, uint32_t column,
                                              uint32_t bytes, uint32_t pitch, const float* weights,
                                              std::byte* mirror, uint64_t policy, Reduce reduce) {
  constexpr uint32_t kSegment = Reduce::kAtOnce * kWarp * kVector;
  const Batch& batch = stage.memory().batch;
  const uint32_t row_span = round_up(bytes, kSegment);
  const std::byte* staged = stage.data();
  uint32_t at = (Stage::lane() / kWarp * kSegment) + (Stage::lane() % kWarp * kVector);
#pragma unroll 1
  for (int row = group.first; row < group.end; ++row) {
    const int count = batch.count[row];
    std::byte* to = batch.row[row];
    if (to == nullptr) {
      continue;
    }
#pragma unroll 1
    for (; at < row_span; at += kSegment * (kTeamThreads / kWarp)) {
      // A segment may reach past the row, but never past the team's memory.
      std::array<uint4, Reduce::kAtOnce> results{};
      if (count > 0) {
        results =
            reduce({staged + at, count, pitch, weights != nullptr ? weights + (row * shape.fan) : nullptr});
      }
#pragma unroll
      for (int i = 0; i < Reduce::kAtOnce; ++i) {
        if (const uint32_t offset = at + (i * kWarp * kVector); offset < bytes) {
          store_vector(to + column + offset, results[i], bytes - offset, shape.aligned, policy);
          if (mirror != nullptr) {
            store_vector(mirror + column + offset, results[i], bytes - offset, shape.aligned,
                         ptx::evict_first());
          }
        }
      }
    }
    at -= row_span;
    staged += count * pitch;
  }
}

// Weights, if any, replace the batch's indices.
template <class Reduce>
__device__ __forceinline__ void reduce_rows(Stage& stage, Shape shape, const float* weights,
                                            std::byte* mirror, Flow flow, Reduce reduce) {
  Batch& batch = stage.memory().batch;
  auto* link_weights = weights != nullptr ? reinterpret_cast<float*>(batch.index.data()) : nullptr;
  Stage::sync();
#pragma unroll 1
  for (int first = 0; first < shape.rows;) {
    const RowGroup group(batch, shape, first);
    first = group.end;
    const uint32_t tile = tile_for(shape.bytes, group.links);
#pragma unroll 1
    for (uint32_t column = 0; column < shape.bytes; column += tile) {
      const uint32_t bytes = lesser(shape.bytes - column, tile);
      if (group.links > 0) {
        stage.vacate();
        stage.begin_load(group.links, bytes, shape.aligned, read_policy(flow.from), [&](auto load) {
          uint32_t offset = 0;
          for_links(batch, shape.fan, group.first, group.end, [&](int /*row*/, int link) {
            load(offset, batch.link[link] + column);
            offset += tile;
          });
        });
        // On the last lanes, while the first starts the loads.
#pragma unroll 1
        for (int link = kTeamThreads - 1 - Stage::lane(); weights != nullptr && link < shape.rows * shape.fan;
             link += kTeamThreads) {
          link_weights[link] = weights[batch.index[link]];
        }
        weights = nullptr;
        stage.end_load();
        if (flow.from == Place::kInbox) {
          for_links(batch, shape.fan, group.first, group.end, [&](int /*row*/, int link) {
            discard(batch.link[link] + column, link != flow.own_link ? bytes : 0);
          });
        }
      }
      reduce_staged(stage, shape, group, column, bytes, tile, link_weights, mirror, write_policy(flow.to),
                    reduce);
    }
  }
  Stage::sync();
}

}  // namespace crossdock::gpu
