#pragma once

namespace crossdock::gpu {

// How many commands the proxy takes from a kernel on the current GPU, onto a wire that does nothing.
double commands_per_second();

}  // namespace crossdock::gpu
