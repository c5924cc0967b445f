// The kernel of send and recv, as host code sees it. All calls are for the current device.
#pragma once

#include <functional>

#include "algorithms/delivery.h"
#include "kernels/launch.h"

namespace crossdock::gpu {

// Returns how many of its teams fit an SM.
int load_delivery(const cudaDeviceProp& gpu);

// GPU memory that lasts until the launch has ended.
using Allocate = std::function<std::byte*(size_t)>;

// `allocate` is called only for a large batch.
void launch_delivery(const Context& context, std::span<const Delivery::Leg> legs,
                     std::span<const Delivery::Item> items, const Grid& grid, cudaStream_t stream,
                     const Allocate& allocate);

}  // namespace crossdock::gpu
