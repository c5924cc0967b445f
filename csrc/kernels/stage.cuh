// A team's staging area. Every mover loads into it, so that many bytes are in flight per thread and
// arithmetic sees aligned vectors, whatever the alignment of its inputs.
#pragma once

#include "algorithms/executor.h"
#include "kernels/signaller.cuh"
#include "kernels/vectors.cuh"

namespace crossdock::gpu {

// Every warp of a team repeats the task's bookkeeping, so more than two are slower.
inline constexpr int kTeamThreads = 2 * kWarp;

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
  __device__ static void sync() { ptx::barrier(team() + 1, kTeamThreads); }
  __device__ static bool all(bool vote) { return ptx::barrier_all(team() + 1, kTeamThreads, vote); }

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

  // Calls `each(load)`, which calls `load(offset, from)` `count` times, to start loading `bytes` each time.
  // `aligned`: all of the addresses and `bytes` are multiples of a vector.
  template <class Each>
  __device__ __forceinline__ void begin_load(int count, uint32_t bytes, bool aligned, uint64_t policy,
                                             Each each) {
    in_bulk_ = bulk() && aligned;
    if (!in_bulk_) {
      each([&](uint32_t offset, const std::byte* from) {
        load_by_vectors(data() + offset, from, bytes, policy);
      });
    } else if (lane() == 0) {
      ptx::fence_before_bulk();
      ptx::expect_bytes(memory_.arrivals, count * bytes);
      each([&](uint32_t offset, const std::byte* from) {
        ptx::bulk_load(data() + offset, from, bytes, memory_.arrivals, policy);
      });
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

  __device__ __noinline__ static void load_by_vectors(std::byte* to, const std::byte* from, uint32_t bytes,
                                                      uint64_t policy) {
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
