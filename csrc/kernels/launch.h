// The kernels, as host code sees them. All calls are for the current device.
#pragma once

#include <cuda_runtime_api.h>

#include "algorithms/census.h"
#include "algorithms/job.h"

namespace crossdock::gpu {

struct Grid {
  int sms;
  int teams_per_sm;
  bool bulk_copies;
};

// Loads every kernel now, because loading one later would wait for all that are running.
// Returns how many teams fit an SM.
int load_kernels(const cudaDeviceProp& gpu);

void launch(const Context& context, const Job& job, const Grid& grid, cudaStream_t stream);

void load_packing();
void launch_packing(std::span<const Packing> packings, bool unpacks, cudaStream_t stream);

void load_census();
void launch_census(const Census& census, int64_t tokens, cudaStream_t stream);

// Copies whole words to the GPU in kernel arguments, which a CUDA graph captures by value.
void upload(void* to, std::span<const std::byte> from, cudaStream_t stream);

// Stores `value` at `offset + 8 * rank` in every window.
void launch_probe(std::byte* windows, uint64_t window_bytes, int ranks, int rank, uint64_t offset,
                  uint64_t value, cudaStream_t stream);

}  // namespace crossdock::gpu
