// Asking other processes how they are doing. Their beacons answer, whatever their other threads do.
#pragma once

#include <functional>

#include "core/deadline.h"
#include "core/error.h"
#include "transport/address.h"
#include "transport/secret.h"

namespace crossdock {

// How to reach one rank of one group. It travels through the store.
struct Locator {
  Secret name;  // of the Unix socket
  Secret knock;
  uint64_t machine;
  uint64_t post;    // which of the process's groups
  Address address;  // none until the job is known to span machines
  int32_t rank;     // global
  std::array<char, 64> host;

  static constexpr uint64_t kAnyPost = 0;  // for a question about the process alone
  static constexpr std::string_view kSocketPrefix = "crossdock-beacon-";

  [[nodiscard]] std::string socket_name() const;
  [[nodiscard]] std::string host_name() const;
};

// Equal exactly where abstract sockets reach, whatever the host names say.
uint64_t this_machine();

struct Question {
  Secret knock;
  uint64_t post;
  uint32_t recent;  // how many of its operations to list
  uint32_t wants_directory;
};

struct Answer {
  // Of a process that has exited the kernel refuses the call, and of one that is stopped it takes it.
  enum class Standing : uint8_t { kUnknown, kSilent, kGone, kLeft, kMember };

  Standing standing = Standing::kUnknown;
  std::optional<Error> failure;  // of the group
  std::optional<Error> setback;  // of any group, if it is another rank's fault and nothing was started since
  std::string doing;
  std::optional<Locator> awaited;
  std::string recent;
  std::vector<Locator> directory;

  // With the beacon's name, which shows that the caller has the right number.
  [[nodiscard]] std::string print(const Secret& name) const;
  static Answer parse(const std::string& printed, const Secret& name);
};

// Both kinds of socket carry an answer in pieces of at most this size, and then close.
inline constexpr size_t kAnswerPiece = 16384;

struct Inquiry {
  Clock::duration patience;
  uint32_t recent = 0;
  bool wants_directory = false;
  std::function<bool()> called_off = [] { return false; };
};

// An answer for each, in order.
std::vector<Answer> ask(const std::vector<Locator>& locators, const Inquiry& inquiry);

}  // namespace crossdock
