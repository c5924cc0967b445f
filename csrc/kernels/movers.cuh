// The GPU's data movers, which algorithms/executor.h describes. Each takes the data through the
// team's stage in as few rounds as fit.
#pragma once

#include "kernels/stage.cuh"

namespace crossdock::gpu {

// Data that a mover writes to a window came from a tensor, and the other way round.
struct Policies {
  uint64_t read;
  uint64_t write;

  __device__ __forceinline__ Policies(Target target, int mode) {
    const uint64_t window = (mode & 1) ? ptx::evict_last() : ptx::evict_normal();
    const uint64_t window_read = (mode & 2) ? ptx::evict_first() : window;
    read = target == Target::kWindow ? ptx::evict_first() : window_read;
    write = target == Target::kWindow ? window : ptx::evict_first();
  }
};

// The most columns of `bytes` that `inputs` rows can stage in `room`, evened out over the rounds.
__device__ __forceinline__ uint32_t tile_for(uint32_t bytes, uint32_t inputs, uint32_t room) {
  const uint32_t padded = round_up(bytes, kVector);
  if (padded * inputs <= room) {
    return padded;
  }
  const uint32_t unit = room / inputs >= 8 * Layout::kLine ? Layout::kLine : kVector;
  const uint32_t widest = round_down(room / inputs, unit);
  return round_up(ceil_div(bytes, ceil_div(bytes, widest)), unit);
}

__device__ __forceinline__ void copy(Stage& stage, std::byte* to, const std::byte* from,
                                     uint32_t bytes, Target target, Policies policies) {
  for (uint32_t done = 0; done < bytes; done += Stage::kBytes) {
    const uint32_t length = lesser(bytes - done, Stage::kBytes);
    stage.vacate();
    stage.begin_load(1, 1, 0, length, is_aligned(from + length, kVector) && length % kVector == 0,
                     policies.read, [&](int) { return from + done; });
    stage.end_load();
    if (target == Target::kWindow || !stage.can_store_in_bulk() || !is_aligned(to, kVector)) {
      Stage::store_by_vectors(to + done, stage.data(), length, policies.write);
    } else if (Stage::lane() == 0) {
      ptx::bulk_store(to + done, stage.data(), length, policies.write);
    }
  }
  Stage::sync();
}

// A barrier that tells whether the batch's pointers and length are all multiples of a vector.
__device__ __forceinline__ bool batch_is_aligned(const Batch& batch, Shape shape) {
  uintptr_t bits = shape.bytes;
  for (int link = Stage::lane(); link < shape.rows * shape.fan; link += kTeamThreads) {
    const int row = link / shape.fan;
    if (link % shape.fan < batch.count[row]) {
      bits |= reinterpret_cast<uintptr_t>(batch.link[link]) | reinterpret_cast<uintptr_t>(batch.row[row]);
    }
  }
  return Stage::all(bits % kVector == 0);
}

// Stages the rows that have links, `room` bytes at a time, and calls `use(column, bytes, pitch)`.
template <class Use>
__device__ __forceinline__ void for_staged_rows(Stage& stage, Shape shape, uint32_t room,
                                                Policies policies, Use use) {
  const Batch& batch = stage.memory().batch;
  Stage::sync();
  int wanted = 0;
  for (int row = 0; row < shape.rows; ++row) {
    wanted += batch.count[row] > 0 ? 1 : 0;
  }
  const bool aligned = batch_is_aligned(batch, shape);
  const uint32_t tile = tile_for(shape.bytes, shape.rows, room);
  for (uint32_t column = 0; wanted > 0 && column < shape.bytes; column += tile) {
    const uint32_t bytes = lesser(shape.bytes - column, tile);
    stage.vacate();
    stage.begin_load(shape.rows, wanted, tile, bytes, aligned, policies.read, [&](int row) {
      return batch.count[row] > 0 ? batch.row[row] + column : nullptr;
    });
    stage.end_load();
    use(column, bytes, tile);
  }
  Stage::sync();
}

__device__ __forceinline__ void fan_out(Stage& stage, Shape shape, Policies policies) {
  const Batch& batch = stage.memory().batch;
  for_staged_rows(stage, shape, Stage::kBytes, policies, [&](uint32_t column, uint32_t bytes, uint32_t pitch) {
    if (stage.can_store_in_bulk()) {
      for (int link = Stage::lane(); link < shape.rows * shape.fan; link += kTeamThreads) {
        const int row = link / shape.fan;
        if (link % shape.fan < batch.count[row]) {
          ptx::bulk_store(batch.link[link] + column, stage.data() + (row * pitch), bytes, policies.write);
        }
      }
      return;
    }
    for (int row = 0; row < shape.rows; ++row) {
      for (int i = 0; i < batch.count[row]; ++i) {
        Stage::store_by_vectors(batch.link[(row * shape.fan) + i] + column,
                                stage.data() + (row * pitch), bytes, policies.write);
      }
    }
  });
}

// Each warp takes a segment of a link at a time, and keeps its own share of each dot product.
template <class Reducer>
__device__ __forceinline__ void scale_and_dot(Stage& stage, Shape shape, const Scaling& scaling,
                                              Policies policies) {
  constexpr int kWarps = kTeamThreads / kWarp;
  constexpr int kInFlight = 4;
  constexpr uint32_t kSegment = kInFlight * kWarp * kVector;
  constexpr uint32_t kRoom = Stage::kBytes - (Batch::kLinks * kWarps * sizeof(float));
  const Batch& batch = stage.memory().batch;
  auto* shares = reinterpret_cast<float*>(stage.data() + kRoom);
  const int warp = Stage::lane() / kWarp;
  const uint32_t thread_offset = Stage::lane() % kWarp * kVector;

  auto do_segment = [&](int link, const std::byte* staged, uint32_t column, uint32_t bytes) {
    const int32_t index = batch.index[link];
    const std::byte* partner = scaling.partners + (index * scaling.pitch) + column;
    const float weight = scaling.weights[index];
    std::array<uint4, kInFlight> partners;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t at = thread_offset + (i * kWarp * kVector);
      partners[i] = scaling.dots != nullptr && at < bytes ? load_vector(partner + at, bytes - at) : uint4{};
    }
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t at = thread_offset + (i * kWarp * kVector);
      if (at < bytes) {
        const uint4 vector = *reinterpret_cast<const uint4*>(staged + at);
        dot += Accumulator<Reducer>::dot(vector, partners[i]);
        store_vector(batch.link[link] + column + at, Accumulator<Reducer>(vector, weight).rounded(),
                     bytes - at, policies.write);
      }
    }
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      dot += __shfl_xor_sync(kWholeWarp, dot, distance);
    }
    if (thread_offset == 0) {
      shares[(link * kWarps) + warp] += dot;
    }
  };

  stage.vacate();
  for (int i = Stage::lane(); i < shape.rows * shape.fan * kWarps; i += kTeamThreads) {
    shares[i] = 0;
  }
  for_staged_rows(stage, shape, kRoom, policies, [&](uint32_t column, uint32_t bytes, uint32_t pitch) {
    int turn = 0;
    for (int row = 0; row < shape.rows; ++row) {
      for (int i = 0; i < batch.count[row]; ++i) {
        for (uint32_t at = 0; at < bytes; at += kSegment) {
          if (turn++ % kWarps == warp) {
            do_segment((row * shape.fan) + i, stage.data() + (row * pitch) + at, column + at,
                       lesser(bytes - at, kSegment));
          }
        }
      }
    }
  });
  for (int link = Stage::lane(); link < shape.rows * shape.fan; link += kTeamThreads) {
    if (scaling.dots != nullptr && link % shape.fan < batch.count[link / shape.fan]) {
      float dot = 0;
      for (int i = 0; i < kWarps; ++i) {
        dot += shares[(link * kWarps) + i];
      }
      scaling.dots[batch.index[link]] = dot;
    }
  }
  Stage::sync();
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
    while (end < shape.rows && (links + batch.count[end]) * padded <= Stage::kBytes) {
      links += batch.count[end++];
    }
  }

  // The link that is staged in place `i`.
  [[nodiscard]] __device__ __forceinline__ int link(const Batch& batch, int fan, int i) const {
    int row = first;
    while (i >= batch.count[row]) {
      i -= batch.count[row++];
    }
    return (row * fan) + i;
  }
};

// Vectors of any reduction.
struct AnyReducer {
  static constexpr int kAtOnce = 1;
  Reduction reduction;

  template <int>
  [[nodiscard]] __device__ __forceinline__ std::array<uint4, 1> reduce(Staged inputs) const {
    return {reduce_vector(inputs, reduction)};
  }
};

// Vectors of a sum whose type is known, which is worth unrolling.
template <class Reducer>
struct RowSummer {
  static constexpr int kAtOnce = 2;

  template <int kVectors>
  [[nodiscard]] __device__ __forceinline__ std::array<uint4, kVectors> reduce(Staged inputs) const {
    return reduce_vectors<Reducer, kVectors>(inputs, kTeamThreads * kVector);
  }
};

// Weights, if any, replace the batch's indices.
template <class Reduce>
__device__ __forceinline__ void reduce_rows(Stage& stage, Shape shape, const float* weights,
                                            std::byte* mirror, Policies policies, Reduce reduce) {
  Batch& batch = stage.memory().batch;
  auto* link_weights = reinterpret_cast<float*>(batch.index.data());
  Stage::sync();
  const bool aligned = batch_is_aligned(batch, shape);
  for (int first = 0; first < shape.rows && shape.bytes > 0;) {
    const RowGroup group(batch, shape, first);
    first = group.end;
    const uint32_t tile = tile_for(shape.bytes, group.links, Stage::kBytes);
    for (uint32_t column = 0; column < shape.bytes; column += tile) {
      const uint32_t bytes = lesser(shape.bytes - column, tile);
      if (group.links > 0) {
        stage.vacate();
        stage.begin_load(group.links, group.links, tile, bytes, aligned, policies.read, [&](int i) {
          return batch.link[group.link(batch, shape.fan, i)] + column;
        });
        for (int i = Stage::lane(); weights != nullptr && column == 0 && i < group.links; i += kTeamThreads) {
          const int link = group.link(batch, shape.fan, i);
          link_weights[link] = weights[batch.index[link]];
        }
        stage.end_load();
      }

      // Threads carry on from one row into the next, so narrow rows keep them all busy.
      const std::byte* staged = stage.data();
      uint32_t at = Stage::lane() * kVector;
      for (int row = group.first; row < group.end; ++row) {
        const int count = batch.count[row];
        if (std::byte* to = batch.row[row]) {
          const float* row_weights = weights != nullptr ? link_weights + (row * shape.fan) : nullptr;
          constexpr uint32_t kStep = kTeamThreads * kVector;
          if constexpr (constexpr int kAtOnce = Reduce::kAtOnce; kAtOnce > 1) {
            for (; aligned && count > 0 && at + ((kAtOnce - 1) * kStep) < bytes; at += kAtOnce * kStep) {
              const auto results = reduce.template reduce<kAtOnce>({staged + at, count, tile, row_weights, false});
#pragma unroll
              for (int i = 0; i < kAtOnce; ++i) {
                ptx::store(to + column + at + (i * kStep), results[i], policies.write);
              }
            }
          }
          for (; at < bytes; at += kStep) {
            const uint4 result =
                count > 0 ? reduce.template reduce<1>({staged + at, count, tile, row_weights, false})[0] : uint4{};
            store_vector(to + column + at, result, bytes - at, policies.write);
            if (mirror != nullptr) {
              store_vector(mirror + column + at, result, bytes - at, ptx::evict_first());
            }
          }
          at -= round_up(bytes, kVector);
        }
        staged += count * tile;
      }
    }
  }
  Stage::sync();
}

}  // namespace crossdock::gpu
