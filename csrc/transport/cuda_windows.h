// Windows that kernels on the current GPU can reach.
#pragma once

#include <optional>

#include "transport/windows.h"

namespace crossdock {

inline constexpr uint64_t kDefaultGpuWindowBytes = 64 * kMiB;

// In each rank's GPU memory, not yet zeroed. Returns nothing, on all ranks, if any rank cannot map
// any other's.
std::optional<Windows> share_gpu_windows(Mesh& mesh, uint64_t bytes, int device);

// For GPUDirect RDMA. There is no descriptor where the driver cannot make one.
Descriptor export_dma_buf(std::byte* window, uint64_t bytes);
bool needs_rdma_flush(int device);

// In host memory, for GPUs without peer access or GPUDirect, and for boards.
Windows share_pinned_windows(Mesh& mesh, uint64_t bytes);

}  // namespace crossdock
