#pragma once

#include "core/portable.h"

namespace crossdock {

// What crossdock.stats reports, of one window or of several.
struct Traffic {
  uint64_t window_bytes = 0;
  uint64_t peer_bytes_sent = 0;
  uint64_t network_bytes_sent = 0;
  const char* network = nullptr;

  // The bytes sent add up. Of the windows, the larger counts unless they are `together`.
  void add(const Traffic& other, bool together = false) {
    window_bytes = together ? window_bytes + other.window_bytes : greater(window_bytes, other.window_bytes);
    peer_bytes_sent += other.peer_bytes_sent;
    network_bytes_sent += other.network_bytes_sent;
    network = other.network != nullptr ? other.network : network;
  }
};

}  // namespace crossdock
