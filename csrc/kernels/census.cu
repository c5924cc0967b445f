#include "kernels/launch.h"
#include "kernels/launching.cuh"
#include "kernels/ptx.cuh"

namespace crossdock::gpu {
namespace {

constexpr int kThreads = 128;

// Nothing here waits, so the SM budget does not apply.
__global__ void __launch_bounds__(kThreads)
    census_kernel(const __grid_constant__ Census census, int64_t tokens) {
  ptx::await_predecessor();
  if (const int64_t token = (int64_t{blockIdx.x} * kThreads) + threadIdx.x; token < tokens) {
    census(token);
  }
}

}  // namespace

void load_census() { load(census_kernel); }

void launch_census(const Census& census, int64_t tokens, cudaStream_t stream) {
  const auto blocks = static_cast<uint32_t>(greater(ceil_div(tokens, kThreads), 1));
  launch_early<census_kernel>({blocks, kThreads, 0, stream}, census, tokens);
}

}  // namespace crossdock::gpu
