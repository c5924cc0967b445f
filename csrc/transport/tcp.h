// TCP sockets on which no call blocks.
#pragma once

#include <sys/socket.h>

#include "transport/address.h"
#include "transport/posix.h"

namespace crossdock {

// These two return no descriptor on failure, and errno says why.
inline Descriptor open_stream(const Address& address) {
  return Descriptor(socket(address.family(), SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

inline Descriptor accept_stream(const Descriptor& listener) {
  return Descriptor(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
}

inline Descriptor listen_for_streams(const Address& address) {
  Descriptor listener = open_stream(address);
  checked(listener.get(), "cannot open a socket (see ulimit -n)");
  checked(bind(listener.get(), address.get(), address.size()), "cannot bind to " + address.describe());
  checked(listen(listener.get(), SOMAXCONN), "cannot listen on " + address.describe());
  return listener;
}

}  // namespace crossdock
