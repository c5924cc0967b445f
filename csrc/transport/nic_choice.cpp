#include "transport/nic_choice.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "core/error.h"

namespace crossdock {
namespace {

bool is_ipv4(const Gid& gid) {
  constexpr std::array<uint8_t, 12> kPrefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
  return std::equal(kPrefix.begin(), kPrefix.end(), gid.address.begin());
}

bool is_link_local(const Gid& gid) {
  const auto& bytes = gid.address;
  return is_ipv4(gid) ? bytes[12] == 169 && bytes[13] == 254 : bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80;
}

int numa_node(const std::string& pci_path) {
  int node = -1;
  std::ifstream(pci_path + "/numa_node") >> node;
  return node;
}

long shared_folders(const std::filesystem::path& a, const std::filesystem::path& b) {
  return std::distance(a.begin(), std::ranges::mismatch(a, b).in1);
}

}  // namespace

std::string PortOffer::name() const { return text(device, ":", port); }

Gid choose_gid(const PortOffer& offer) {
  for (const bool ipv4_only : {true, false}) {
    for (const Gid& gid : offer.gids) {
      if (offer.infiniband || (gid.roce_v2 && !is_link_local(gid) && (is_ipv4(gid) || !ipv4_only))) {
        return gid;
      }
    }
  }
  throw Error(text("none of its ", offer.gids.size(),
                   " GIDs is RoCE v2 and routable, so give its interface an address that is not link-local"));
}

std::vector<PortOffer> rank_ports(std::vector<PortOffer> offers, const std::string& gpu_pci_path, int seat,
                                  const std::string& wanted) {
  std::erase_if(offers, [&](const PortOffer& offer) {
    return !wanted.empty() && wanted != offer.device && wanted != offer.name();
  });
  const int gpu_node = numa_node(gpu_pci_path);
  auto merit = [&](const PortOffer& offer) {
    return std::tuple(offer.infiniband, offer.gigabits, shared_folders(offer.pci_path, gpu_pci_path),
                      numa_node(offer.pci_path) == gpu_node);
  };
  std::ranges::sort(offers, {}, &PortOffer::name);
  std::ranges::stable_sort(offers, std::greater{}, merit);
  if (!offers.empty()) {
    const auto equals = std::ranges::count(offers, merit(offers.front()), merit);
    std::rotate(offers.begin(), offers.begin() + (seat % equals), offers.begin() + equals);
  }
  return offers;
}

}  // namespace crossdock
