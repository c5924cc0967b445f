#include <algorithm>

#include "kernels/launch.h"
#include "kernels/vectors.cuh"
#include "transport/cuda_calls.h"

namespace crossdock::gpu {
namespace {

constexpr int kThreads = 512;
using SomePackings = std::array<Packing, 32>;

// Each row of blocks takes one packing. Nothing here waits, so the SM budget does not apply.
__global__ void __launch_bounds__(kThreads)
    packing_kernel(const __grid_constant__ SomePackings packings, bool unpacks) {
  const Packing& packing = packings[blockIdx.y];
  const uint32_t at = ((blockIdx.x * kThreads) + threadIdx.x) * kVector;
  if (at >= packing.bytes) {
    return;
  }
  std::byte* loose = packing.loose + (size_t{blockIdx.z} * packing.bytes) + at;
  std::byte* packed = packing.packed + (size_t{blockIdx.z} * packing.pitch) + at;
  const std::byte* from = unpacks ? packed : loose;
  std::byte* to = unpacks ? loose : packed;
  const uint32_t bytes = lesser(packing.bytes - at, kVector);
  if (bytes == kVector && is_aligned(from, kVector) && is_aligned(to, kVector)) {
    *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
  } else {
    store_misaligned(to, load_misaligned(from, bytes), bytes);
  }
}

}  // namespace

void load_packing() {
  cudaFuncAttributes unused{};
  CROSSDOCK_CUDA_CALL(cudaFuncGetAttributes, &unused, packing_kernel);
}

void launch_packing(std::span<const Packing> packings, bool unpacks, cudaStream_t stream) {
  SomePackings some;
  for (size_t done = 0; done < packings.size(); done += some.size()) {
    const auto now = packings.subspan(done, lesser(packings.size() - done, some.size()));
    std::ranges::copy(now, some.begin());
    const uint32_t longest = std::ranges::max(now, {}, &Packing::bytes).bytes;
    const dim3 blocks(greater(ceil_div(longest, kThreads * kVector), 1), now.size(), now[0].rows);
    packing_kernel<<<blocks, kThreads, 0, stream>>>(some, unpacks);
  }
  check_cuda(cudaGetLastError(), "launching a kernel");
}

}  // namespace crossdock::gpu
