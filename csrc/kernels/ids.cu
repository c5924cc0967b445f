#include "kernels/launch.h"
#include "transport/cuda_calls.h"

namespace crossdock::gpu {
namespace {

constexpr int kThreads = 128;

// Nothing here waits, so the SM budget does not apply.
template <class Work>
__global__ void __launch_bounds__(kThreads) id_kernel(const __grid_constant__ Work work, int64_t rows) {
  if (const int64_t row = (int64_t{blockIdx.x} * kThreads) + threadIdx.x; row < rows) {
    work(row);
  }
}

}  // namespace

void load_id_work() {
  cudaFuncAttributes unused{};
  CROSSDOCK_CUDA_CALL(cudaFuncGetAttributes, &unused, id_kernel<Census>);
  CROSSDOCK_CUDA_CALL(cudaFuncGetAttributes, &unused, id_kernel<Localising>);
}

void launch_id_work(const IdWork& work, int64_t rows, cudaStream_t stream) {
  const auto blocks = static_cast<uint32_t>(greater(ceil_div(rows, kThreads), 1));
  std::visit([&](const auto& each) { id_kernel<<<blocks, kThreads, 0, stream>>>(each, rows); }, work);
  check_cuda(cudaGetLastError(), "launching a kernel");
}

}  // namespace crossdock::gpu
