// RDMA, for code that must build without rdma-core's headers.
#pragma once

#include <memory>

#include "core/settings.h"
#include "transport/switchboard.h"
#include "transport/wire.h"

namespace crossdock {

// The memory that a wire reads and writes.
struct Region {
  std::span<std::byte> bytes;
  int dma_buf = -1;          // for GPU memory, where the driver gives one
  bool needs_flush = false;  // before kernels can see what a NIC has written
};

// An open port that has made a working RC queue pair.
class Nic {
 public:
  // Throws Error with the reason why no port will do.
  static std::shared_ptr<Nic> open(const Settings& settings, const std::string& gpu_pci_path, int seat);

  virtual ~Nic() = default;
  [[nodiscard]] virtual bool is_infiniband() const = 0;
  // Throws Error if the region cannot be registered.
  virtual std::unique_ptr<Wire> make_wire(Switchboard switchboard, int ranks, const Region& region) = 0;
};

}  // namespace crossdock
