#pragma once

#include <memory>

#include "core/portable.h"
#include "transport/mesh.h"

namespace crossdock {

// The windows of all seats of the host, zeroed and mapped one after another, so that a peer's
// address is arithmetic. The memory is reference counted: a peer's exit unmaps nothing here.
struct Windows {
  std::shared_ptr<std::byte> first;
  uint64_t bytes_each = 0;
  std::byte* for_nic = nullptr;  // `first`, as host threads and NICs address it
};

// The size that all ranks asked for, or if they asked for none, `fallback` on one host.
uint64_t agree_on_window_bytes(Mesh& mesh, uint64_t wanted, uint64_t fallback);

inline constexpr uint64_t kDefaultHostWindowBytes = 16 * kMiB;
// In either kind of memory. It also holds what is on its way to and from other hosts.
inline constexpr uint64_t kDefaultFarWindowBytes = 64 * kMiB;

Windows share_host_windows(Mesh& mesh, uint64_t bytes);

// The error for a window that cannot be allocated.
std::string describe_shortage(uint64_t bytes, const std::string& cause);

}  // namespace crossdock
