// A team's staging area. Every mover loads into it, so that many bytes are in flight per thread and
// arithmetic sees aligned vectors, whatever the alignment of its inputs.
#pragma once

#include "algorithms/executor.h"
#include "kernels/signaller.cuh"
#include "kernels/vectors.cuh"

#ifndef CROSSDOCK_TEAM_THREADS
#define CROSSDOCK_TEAM_THREADS 96
#endif

namespace crossdock::gpu {

inline constexpr int kTeamThreads = CROSSDOCK_TEAM_THREADS;

struct alignas(128) TeamMemory {
  std::array<std::byte, kScratchBytes> stage;
  Batch batch;
  uint64_t arrivals;
  std::array<uint32_t, 2> tickets;
};

class Stage {
 public:
  static constexpr uint32_t kBytes = kScratchBytes;

  __device__ Stage(TeamMemory& memory, bool bulk_copies) : memory_(memory), bulk_(bulk_copies) {
    if (bulk() && lane() == 0) {
      ptx::init_arrivals(memory_.arrivals);
    }
  }

  __device__ static int lane() { return static_cast<int>(threadIdx.x % kTeamThreads); }
  __device__ static int team() { return static_cast<int>(threadIdx.x / kTeamThreads); }
  __device__ static void sync() { ptx::barrier<kTeamThreads>(team() + 1); }
  __device__ static bool all(bool vote) { return ptx::barrier_all<kTeamThreads>(team() + 1, vote); }

  __device__ std::byte* data() { return memory_.stage.data(); }
  __device__ TeamMemory& memory() { return memory_; }

  // A barrier after which the stage may be overwritten.
  __device__ __forceinline__ void vacate() {
    if (bulk()) {
      ptx::await_bulk_store_reads();
    }
    sync();
  }

  __device__ void finish() {
    if (bulk()) {
      ptx::await_bulk_stores();
    }
  }

  // Starts to load `bytes` from each `source(i)` that is not null, to i * pitch. `loads` says how
  // many are not; `aligned`, that all of them and `bytes` are multiples of a vector.
  template <class Source>
  __device__ __forceinline__ void begin_load(int sources, int loads, uint32_t pitch, uint32_t bytes,
                                             bool aligned, uint64_t policy, Source source) {
    in_bulk_ = bulk() && aligned;
    if (in_bulk_) {
      if (lane() < sources) {
        ptx::fence_before_bulk();
      }
      if (lane() == 0) {
        ptx::expect_bytes(memory_.arrivals, loads * bytes);
      }
      for (int i = lane(); i < sources; i += kTeamThreads) {
        if (const std::byte* from = source(i)) {
          ptx::bulk_load(data() + (i * pitch), from, bytes, memory_.arrivals, policy);
        }
      }
      return;
    }
    for (int i = 0; i < sources; ++i) {
      if (const std::byte* from = source(i)) {
        load_by_vectors(data() + (i * pitch), from, bytes, policy);
      }
    }
  }

  // A barrier after which the whole team sees the loads.
  __device__ __forceinline__ void end_load() {
    if (in_bulk_) {
      ptx::await_bulk_loads(memory_.arrivals, phase_);
      phase_ ^= 1;
    } else {
      ptx::await_async_loads();
    }
    sync();
  }

  // Flags do not wait for bulk stores, so only results are written with them.
  [[nodiscard]] __device__ bool can_store_in_bulk() const { return ptx::kHasBulkCopies && in_bulk_; }

  __device__ __forceinline__ static void store_by_vectors(std::byte* to, const std::byte* staged,
                                                          uint32_t bytes, uint64_t policy) {
    const uint32_t head = lesser(bytes, -reinterpret_cast<uintptr_t>(to) % kVector);
    const uint32_t tail = head + round_down(bytes - head, kVector);
    if (head == 0) {
#pragma unroll 4
      for (uint32_t at = lane() * kVector; at < tail; at += kTeamThreads * kVector) {
        ptx::store(to + at, *reinterpret_cast<const uint4*>(staged + at), policy);
      }
    } else {
      for (uint32_t at = head + (lane() * kVector); at < tail; at += kTeamThreads * kVector) {
        ptx::store(to + at, load_misaligned(staged + at, kVector), policy);
      }
    }
    const uint32_t edge = lane() < head ? lane() : tail + lane() - head;
    if (edge < bytes) {
      to[edge] = staged[edge];
    }
  }

 private:
  [[nodiscard]] __device__ bool bulk() const { return ptx::kHasBulkCopies && bulk_; }

  __device__ __forceinline__ static void load_by_vectors(std::byte* to, const std::byte* from,
                                                         uint32_t bytes, uint64_t policy) {
#pragma unroll 1
    for (uint32_t at = lane() * kVector; at < bytes; at += kTeamThreads * kVector) {
      if (at + kVector <= bytes && is_aligned(from, kVector)) {
        ptx::load_async(to + at, from + at, policy);
      } else {
        *reinterpret_cast<uint4*>(to + at) = load_misaligned(from + at, lesser(bytes - at, kVector));
      }
    }
  }

  TeamMemory& memory_;
  bool bulk_;
  bool in_bulk_ = false;
  uint32_t phase_ = 0;
};

}  // namespace crossdock::gpu
