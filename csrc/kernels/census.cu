#include "kernels/launch.h"
#include "kernels/launching.cuh"
#include "kernels/ptx.cuh"

namespace crossdock::gpu {
namespace {

constexpr int kThreads = 256;

// Nothing here waits, so the SM budget does not apply. A lone block clears the counters first.
__global__ void __launch_bounds__(kThreads)
    census_kernel(const __grid_constant__ Census census, int64_t tokens) {
  ptx::await_predecessor();
  if (gridDim.x == 1) {
    census.clear(static_cast<int>(threadIdx.x), kThreads);
    __syncthreads();
  }
  if (const int64_t token = (int64_t{blockIdx.x} * kThreads) + threadIdx.x; token < tokens) {
    census(token);
  }
}

}  // namespace

void load_census() { load(census_kernel); }

void launch_census(const Census& census, int64_t tokens, cudaStream_t stream) {
  const bool is_short = tokens <= kThreads;
  launch_early<census_kernel>({1, kThreads, 0, stream}, census, is_short ? tokens : 0);
  if (!is_short) {
    const auto blocks = static_cast<uint32_t>(ceil_div(tokens, kThreads));
    launch_early<census_kernel>({blocks, kThreads, 0, stream}, census, tokens);
  }
}

}  // namespace crossdock::gpu
