#pragma once

#include <sys/eventfd.h>

#include <atomic>

#include "transport/posix.h"

namespace crossdock {

// Wakes a thread that sleeps on a descriptor, at the cost of a system call only if it does sleep.
class Doorbell {
 public:
  [[nodiscard]] int descriptor() const { return event_.get(); }

  // After making work for the sleeper.
  void ring() {
    if (armed_.exchange(false)) {
      eventfd_write(event_.get(), 1);
    }
  }

  // The sleeper looks for work once more after this.
  void arm() {
    eventfd_t ignored = 0;
    eventfd_read(event_.get(), &ignored);
    armed_.exchange(true);
  }

  void disarm() { armed_.exchange(false); }

 private:
  Descriptor event_{
      checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "cannot make an eventfd (see ulimit -n)")};
  std::atomic<bool> armed_ = false;
};

}  // namespace crossdock
