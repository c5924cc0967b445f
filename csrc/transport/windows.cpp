#include "transport/windows.h"

#include <fcntl.h>
#include <sys/mman.h>

namespace crossdock {
namespace {

std::byte* map(void* at, uint64_t bytes, int protection, int flags, int fd) {
  void* mapped = mmap(at, bytes, protection, flags, fd, 0);
  checked(mapped == MAP_FAILED ? -1 : 0, "cannot map a window (see ulimit -n and -v)");
  return static_cast<std::byte*>(mapped);
}

}  // namespace

uint64_t agree_on_window_bytes(Mesh& mesh, uint64_t wanted, uint64_t fallback) {
  fallback = mesh.spans_hosts() ? kDefaultFarWindowBytes : fallback;
  const std::vector<uint64_t> sizes = mesh.gather(wanted != 0 ? wanted : fallback);
  for (int rank = 1; rank < mesh.roster().size(); ++rank) {
    if (sizes[rank] != sizes[0]) {
      throw mesh.roster().error(
          text(mesh.roster().describe({0, rank}), " ask for windows of ", sizes[0], " and ", sizes[rank],
               " bytes; give all ranks the same CROSSDOCK_WINDOW_SIZE"),
          {0, rank});
    }
  }
  const uint64_t least = round_up(mesh.roster().size() * kMinWindowBytesPerRank, kMinWindowBytes);
  if (mesh.spans_hosts() && sizes[0] < least) {
    throw mesh.roster().error(
        text(mesh.roster().size(), " ranks across hosts need a CROSSDOCK_WINDOW_SIZE of ", least / kMiB,
             " MiB or more"),
        {});
  }
  return sizes[0];
}

std::string describe_shortage(uint64_t bytes, const std::string& cause) {
  return text("a window of ", bytes, " bytes cannot be allocated (", cause,
              "); free some memory or lower CROSSDOCK_WINDOW_SIZE");
}

Windows share_host_windows(Mesh& mesh, uint64_t bytes) {
  Descriptor mine;
  mesh.require([&] {
    mine = Descriptor(checked(memfd_create("crossdock", MFD_CLOEXEC), "memfd_create"));
    // Allocated now, so that a shortage is an error here and not a SIGBUS later.
    if (const int code = posix_fallocate(mine.get(), 0, static_cast<off_t>(bytes)); code != 0) {
      throw Error(describe_shortage(bytes, std::generic_category().message(code)));
    }
  });
  const std::vector<Message> shared = mesh.exchange("", mine.get());

  Windows windows{.first = nullptr, .bytes_each = bytes};
  mesh.require([&] {
    const uint64_t total = bytes * shared.size();
    windows.first.reset(map(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1),
                        [total](std::byte* first) { munmap(first, total); });
    for (size_t rank = 0; rank < shared.size(); ++rank) {
      map(windows.first.get() + (rank * bytes), bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
          shared[rank].attachment.get());
    }
  });
  windows.for_nic = windows.first.get();
  return windows;
}

}  // namespace crossdock
