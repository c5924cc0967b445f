#include "transport/monitor.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <cstdio>
#include <cstdlib>
#include <iterator>

namespace crossdock {
namespace {

constexpr int kKernelTickMs = 20;

std::string print(const Error& error) {
  std::string ranks;
  for (const int rank : error.ranks()) {
    ranks += text(rank, " ");
  }
  return text(ranks, "\n", error.what());
}

Error parse(const std::string& printed) {
  const size_t line_end = printed.find('\n');
  std::istringstream ranks(printed.substr(0, line_end));
  return Error(printed.substr(line_end + 1), {std::istream_iterator<int>(ranks), {}});
}

}  // namespace

Monitor::Monitor(Mesh mesh, Status& status, bool watch_kernels)
    : mesh_(std::move(mesh)),
      status_(status),
      stop_(checked(eventfd(0, EFD_CLOEXEC), "cannot make an eventfd (see ulimit -n)")),
      thread_(&Monitor::watch, this, watch_kernels ? kKernelTickMs : -1) {}

Monitor::~Monitor() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

Error Monitor::failure() {
  if (load_flag(status_.faulted) != 0) {
    fail(explain(status_.fault, roster()));
  }
  const std::scoped_lock lock(mutex_);
  return failure_.value_or(Error("crossdock: an operation failed"));
}

void Monitor::fail(const Error& error) {
  const std::scoped_lock lock(mutex_);
  if (failure_) {
    return;
  }
  failure_ = error;
  // Peers hear the cause before anything here can end the process and close the sockets.
  for (int peer = 0; peer < roster().size(); ++peer) {
    if (peer != roster().rank) {
      send_message(mesh_.socket(peer), print(error));
    }
  }
  store_flag(status_.abort, 1);
}

bool Monitor::listen_to(int peer) {
  const auto message = receive_message(mesh_.socket(peer));
  if (message && message->bytes.empty()) {
    // Not yet a failure: only a wait that still needs this peer makes it one.
    store_flag(status_.departed[peer], 1);
    return false;
  }
  if (message) {
    // Passed on, so that a rank which then sees this one leave already knows the first cause.
    fail(parse(message->bytes));
  }
  return true;
}

void Monitor::watch(int tick_ms) {
  std::vector<pollfd> sockets(roster().size());
  for (int peer = 0; peer < roster().size(); ++peer) {
    const Descriptor& socket = peer == roster().rank ? stop_ : mesh_.socket(peer);
    sockets[peer] = {.fd = socket.get(), .events = POLLIN, .revents = 0};
  }
  while (sockets[roster().rank].revents == 0) {
    poll(sockets.data(), sockets.size(), tick_ms);
    for (int peer = 0; peer < roster().size(); ++peer) {
      if (peer != roster().rank && sockets[peer].revents != 0 && !listen_to(peer)) {
        sockets[peer].fd = -1;
      }
    }
    if (load_flag(status_.holding) != 0) {
      std::fprintf(stderr,
                   "%s\ncrossdock: ending rank %d so that no GPU work uses partial results "
                   "(CROSSDOCK_ON_ERROR=raise raises instead)\n",
                   failure().what(), roster().global_ranks[roster().rank]);
      std::_Exit(EXIT_FAILURE);
    }
    if (load_flag(status_.faulted) != 0 && load_flag(status_.abort) == 0) {
      failure();
    }
  }
}

}  // namespace crossdock
