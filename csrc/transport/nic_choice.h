// Which RDMA port a rank should use, and by which address. Needs no verbs.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace crossdock {

struct Gid {
  std::array<uint8_t, 16> address;
  int index;
  bool roce_v2;
};

struct PortOffer {
  std::string device;
  int port;
  std::string pci_path;  // in sysfs, with links resolved
  bool infiniband;
  std::vector<Gid> gids;
  double gigabits = 0;

  [[nodiscard]] std::string name() const;
};

// For RoCE, one that is version 2 and routable, IPv4 first. Throws Error, saying what there is.
Gid choose_gid(const PortOffer& offer);

// Best first: InfiniBand before Ethernet, then the fastest, then the nearest to the GPU on PCIe. A host's
// seats take turns among equals. `wanted` is empty, or names a device or "device:port"; the rest are then
// left out.
std::vector<PortOffer> rank_ports(std::vector<PortOffer> offers, const std::string& gpu_pci_path, int seat,
                                  const std::string& wanted);

}  // namespace crossdock
