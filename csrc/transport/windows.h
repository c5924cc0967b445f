#pragma once

#include <memory>

#include "core/portable.h"
#include "transport/mesh.h"

namespace crossdock {

// The windows of all ranks on the host, zeroed and mapped one after another, so that a peer's
// address is arithmetic. The memory is reference counted: a peer's exit unmaps nothing here.
struct Windows {
  std::shared_ptr<std::byte> first;
  uint64_t bytes_each = 0;
};

// The size that all ranks asked for, or `fallback` if they asked for none.
uint64_t agree_on_window_bytes(Mesh& mesh, uint64_t wanted, uint64_t fallback);

inline constexpr uint64_t kDefaultHostWindowBytes = 16 * kMiB;

Windows share_host_windows(Mesh& mesh, uint64_t bytes);

// The error for a window that cannot be allocated.
std::string describe_shortage(uint64_t bytes, const std::string& cause);

}  // namespace crossdock
