#pragma once

#include <sys/epoll.h>

#include <array>

#include "transport/posix.h"

namespace crossdock {

// A set of descriptors, which is itself a descriptor that is readable when any of them has an event.
class Poller {
 public:
  [[nodiscard]] int descriptor() const { return epoll_.get(); }

  void watch(int descriptor, uint32_t events, uint64_t label) {
    epoll_event event{events, {.u64 = label}};
    checked(epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, descriptor, &event), "epoll_ctl");
  }

  // Closing is not enough while a child that is about to exec holds a copy.
  void forget(int descriptor) { epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, descriptor, nullptr); }

  // Calls `handle(label, events)` for what is ready now. Returns whether anything was.
  template <class Handle>
  bool poll(Handle handle) {
    std::array<epoll_event, 64> events;
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), 0);
    for (int i = 0; i < count; ++i) {
      handle(events[i].data.u64, events[i].events);
    }
    return count > 0;
  }

 private:
  Descriptor epoll_{checked(epoll_create1(EPOLL_CLOEXEC), "cannot make an epoll (see ulimit -n)")};
};

}  // namespace crossdock
