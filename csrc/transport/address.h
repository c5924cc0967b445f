// IPv4 and IPv6 addresses, and which of a host's a listener should take.
#pragma once

#include <netinet/in.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace crossdock {

// The same bytes on every rank. Zeroed, it is no address.
class Address {
 public:
  Address() = default;
  explicit Address(const sockaddr* address);
  // The first of a name's or a number's addresses that has a route.
  static std::optional<Address> resolve(const std::string& name);
  static Address of_socket(int socket);

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  [[nodiscard]] socklen_t size() const;
  [[nodiscard]] int family() const { return storage_.sin6_family; }
  [[nodiscard]] bool is_loopback() const;
  [[nodiscard]] bool is_link_local() const;
  // This host's address on the route there, with no port. Sends nothing.
  [[nodiscard]] std::optional<Address> source() const;
  [[nodiscard]] std::string describe() const;

 private:
  sockaddr_in6 storage_{};
};

struct Interface {
  std::string name;
  Address address;
};

// One entry for each address of each interface that is up.
std::vector<Interface> list_interfaces();

// For CROSSDOCK_IFNAME. Throws Error with the names that there are.
Address address_named(std::span<const Interface> interfaces, const std::string& name);

// Where no route says better: not loopback, and not a bridge for containers or guests. Throws Error.
Address likeliest_address(std::span<const Interface> interfaces);

}  // namespace crossdock
