#pragma once

#include "core/settings.h"
#include "transport/mesh.h"

namespace crossdock {

using GpuId = std::array<char, 16>;

// Whether a group's CUDA collectives go to NCCL. Collective, and the same on all ranks. Unless they ask,
// that is where we would use TCP for want of verbs and NCCL can run: its plugins know other fabrics.
bool chooses_nccl(Mesh& mesh, const Settings& settings, const GpuId& gpu);

}  // namespace crossdock
