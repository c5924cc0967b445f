#include "transport/address.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <set>

#include "core/error.h"
#include "transport/posix.h"

namespace crossdock {
namespace {

uint32_t ipv4_of(const Address& address) {
  return ntohl(reinterpret_cast<const sockaddr_in*>(address.get())->sin_addr.s_addr);
}

// IPv4 first, because it is the likelier to be routed.
template <class Fits>
std::optional<Address> best_of(std::span<const Interface> interfaces, Fits fits) {
  for (const int family : {AF_INET, AF_INET6}) {
    for (const Interface& interface : interfaces) {
      if (interface.address.family() == family && !interface.address.is_link_local() && fits(interface)) {
        return interface.address;
      }
    }
  }
  return std::nullopt;
}

std::string names_of(std::span<const Interface> interfaces) {
  std::set<std::string> seen;
  std::string names;
  for (const Interface& interface : interfaces) {
    if (!interface.address.is_link_local() && seen.insert(interface.name).second) {
      names += text(names.empty() ? "" : ", ", interface.name);
    }
  }
  return names;
}

}  // namespace

Address::Address(const sockaddr* address) {
  storage_.sin6_family = address->sa_family;
  std::memcpy(&storage_, address, size());
}

std::optional<Address> Address::resolve(const std::string& name) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (getaddrinfo(name.c_str(), nullptr, &hints, &first) != 0) {
    return std::nullopt;
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    if (const Address address(entry->ai_addr); address.source()) {
      return address;
    }
  }
  return std::nullopt;
}

Address Address::of_socket(int socket) {
  Address address;
  socklen_t size = sizeof address.storage_;
  checked(getsockname(socket, reinterpret_cast<sockaddr*>(&address.storage_), &size), "getsockname");
  return address;
}

socklen_t Address::size() const { return family() == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6); }

bool Address::is_loopback() const {
  return family() == AF_INET ? ipv4_of(*this) >> 24 == IN_LOOPBACKNET
                             : IN6_IS_ADDR_LOOPBACK(&storage_.sin6_addr);
}

bool Address::is_link_local() const {
  return family() == AF_INET ? ipv4_of(*this) >> 16 == 0xa9fe : IN6_IS_ADDR_LINKLOCAL(&storage_.sin6_addr);
}

std::optional<Address> Address::source() const {
  // Both families keep the port in the same place. Connecting needs one, whichever it is.
  Address target = *this;
  target.storage_.sin6_port = htons(1);
  const Descriptor probe(socket(family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!probe || connect(probe.get(), target.get(), target.size()) != 0) {
    return std::nullopt;
  }
  Address source = of_socket(probe.get());
  source.storage_.sin6_port = 0;
  return source;
}

std::string Address::describe() const {
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(get(), size(), host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return storage_.sin6_port == 0 ? host.data() : text(host.data(), " port ", ntohs(storage_.sin6_port));
}

std::vector<Interface> list_interfaces() {
  ifaddrs* first = nullptr;
  checked(getifaddrs(&first), "cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if ((family == AF_INET || family == AF_INET6) && (entry->ifa_flags & IFF_UP) != 0) {
      interfaces.push_back({entry->ifa_name, Address(entry->ifa_addr)});
    }
  }
  return interfaces;
}

Address address_named(std::span<const Interface> interfaces, const std::string& name) {
  if (const auto address =
          best_of(interfaces, [&](const Interface& interface) { return interface.name == name; })) {
    return *address;
  }
  throw Error(text("CROSSDOCK_IFNAME is '", name, "', but the interfaces that are up with an address are ",
                   names_of(interfaces)));
}

Address likeliest_address(std::span<const Interface> interfaces) {
  static constexpr std::array kBridges{"docker", "br-", "virbr", "cni", "podman", "lxcbr", "lxdbr", "kube-"};
  auto fits = [](const Interface& interface) {
    return !interface.address.is_loopback() && std::ranges::none_of(kBridges, [&](const char* bridge) {
      return interface.name.starts_with(bridge);
    });
  };
  if (const auto address = best_of(interfaces, fits)) {
    return *address;
  }
  throw Error(
      text("no interface leads to the other hosts; set CROSSDOCK_IFNAME to one of ", names_of(interfaces)));
}

}  // namespace crossdock
