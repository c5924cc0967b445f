#include "transport/proxy.h"

#include <poll.h>
#include <pthread.h>

#include "core/deadline.h"
#include "transport/per_process.h"

namespace crossdock {
namespace {

using namespace std::chrono_literals;

// Waking costs tens of microseconds, so the thread first yields for a while.
constexpr Clock::duration kLinger = 200us;
constexpr Clock::duration kLingerForKernel = 2ms;
constexpr Clock::duration kLongestPollForKernel = 100us;

}  // namespace

std::shared_ptr<Proxy> Proxy::shared() { return shared_by_process<Proxy>(); }

Proxy::Proxy() : thread_(&Proxy::serve, this) {}

Proxy::~Proxy() {
  stopping_ = true;
  doorbell_.ring();
  thread_.join();
}

Proxy::Interruption::Interruption(Proxy& proxy) : proxy_(proxy) {
  ++proxy_.interrupters_;
  proxy_.mutex_.lock();
  --proxy_.interrupters_;
}

Proxy::Interruption::~Interruption() {
  proxy_.mutex_.unlock();
  proxy_.doorbell_.ring();
}

void Proxy::add(Client& client) {
  interrupt([&] {
    poller_.watch(client.descriptor(), EPOLLIN, reinterpret_cast<uintptr_t>(&client));
    clients_.push_back(&client);
  });
}

void Proxy::remove(Client& client) {
  interrupt([&] {
    poller_.forget(client.descriptor());
    std::erase(clients_, &client);
  });
}

Proxy::Round Proxy::serve_once(bool before_sleep) {
  // A mutex is not fair, and this thread would take it again at once.
  while (interrupters_ > 0) {
    std::this_thread::yield();
  }
  const std::scoped_lock lock(mutex_);
  Round round;
  for (Client* client : clients_) {
    if (before_sleep) {
      client->prepare_to_sleep();
    }
    // Asked first: a kernel that has ended has left all its commands in the queue.
    round.expects_kernel |= client->expects_kernel();
    round.busy |= client->pump(/*woken=*/false);
  }
  round.busy |= poller_.poll(
      [](uint64_t client, uint32_t /*events*/) { reinterpret_cast<Client*>(client)->pump(/*woken=*/true); });
  return round;
}

void Proxy::serve() {
  pthread_setname_np(pthread_self(), "crossdock-proxy");
  auto last_busy = Clock::now();
  bool expected_kernel = false;
  while (!stopping_) {
    Round round = serve_once(/*before_sleep=*/false);
    const auto now = Clock::now();
    if (round.busy || (round.expects_kernel && !expected_kernel)) {
      last_busy = now;
    }
    expected_kernel = round.expects_kernel;
    if (round.busy) {
      continue;
    }
    if (now - last_busy < (round.expects_kernel ? kLingerForKernel : kLinger)) {
      std::this_thread::yield();
      continue;
    }
    doorbell_.arm();
    round = serve_once(/*before_sleep=*/true);
    if (!round.busy && !stopping_) {
      std::array<pollfd, 2> sources{{{poller_.descriptor(), POLLIN, 0}, {doorbell_.descriptor(), POLLIN, 0}}};
      const timespec pause{0, std::chrono::nanoseconds(kLongestPollForKernel).count()};
      round.busy =
          ppoll(sources.data(), sources.size(), round.expects_kernel ? &pause : nullptr, nullptr) > 0;
    }
    doorbell_.disarm();
    if (round.busy) {
      last_busy = Clock::now();
    }
  }
}

}  // namespace crossdock
