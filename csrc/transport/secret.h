#pragma once

#include <sys/random.h>

#include <array>
#include <cstdint>

#include "transport/posix.h"

namespace crossdock {

using Secret = std::array<uint64_t, 2>;

inline Secret fresh_secret() {
  Secret secret;
  checked(getrandom(secret.data(), sizeof secret, 0), "getrandom");
  return secret;
}

// Takes as long whichever bits differ.
inline bool same(const Secret& a, const Secret& b) { return ((a[0] ^ b[0]) | (a[1] ^ b[1])) == 0; }

}  // namespace crossdock
