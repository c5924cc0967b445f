#pragma once

#include "transport/cuda_calls.h"

namespace crossdock::gpu {

template <class Kernel>
cudaFuncAttributes load(Kernel kernel) {
  cudaFuncAttributes attributes{};
  CROSSDOCK_CUDA_CALL(cudaFuncGetAttributes, &attributes, kernel);
  return attributes;
}

// Lets the launch overlap the end of the kernel before it. The kernel must begin with ptx::await_predecessor.
template <auto kKernel, class... Arguments>
void launch_early(cudaLaunchConfig_t config, const Arguments&... arguments) {
  // Only code for Hopper and newer waits.
  static const bool can_wait = load(kKernel).ptxVersion >= 90;
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                            .val = {.programmaticStreamSerializationAllowed = 1}};
  config.attrs = &early;
  config.numAttrs = can_wait ? 1 : 0;
  cudaLaunchKernelEx(&config, kKernel, arguments...);
  check_cuda(cudaGetLastError(), "launching a kernel");
}

}  // namespace crossdock::gpu
