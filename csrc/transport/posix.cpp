#include "transport/posix.h"

#include <fcntl.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

namespace crossdock {
namespace {

// A bit for each of the descriptors that Linux allows by default. A lock could be held across the fork.
std::array<std::atomic<uint64_t>, (1 << 20) / 64> owned;

// The numbers stay taken, because the child has copies of their owners.
void disarm_in_child() {
  const int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
  for (size_t word = 0; word < owned.size(); ++word) {
    for (uint64_t bits = owned[word].load(std::memory_order_relaxed); bits != 0; bits &= bits - 1) {
      dup3(nothing, static_cast<int>(word * 64) + std::countr_zero(bits), O_CLOEXEC);
    }
  }
  close(nothing);
}

void mark(int fd, bool is_owned) {
  if (const auto word = static_cast<size_t>(fd) / 64; word < owned.size()) {
    const uint64_t bit = uint64_t{1} << (fd % 64);
    is_owned ? owned[word] |= bit : owned[word] &= ~bit;
  }
}

}  // namespace

pid_t this_process() {
  static std::atomic<pid_t> process = getpid();
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { process = getpid(); });
  return process;
}

Descriptor::Descriptor(int fd) : fd_(fd) {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, disarm_in_child);
  if (fd_ >= 0) {
    mark(fd_, true);
  }
}

Descriptor::~Descriptor() {
  if (fd_ >= 0) {
    mark(fd_, false);
    close(fd_);
  }
}

}  // namespace crossdock
