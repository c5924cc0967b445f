#include "cpu/minder.h"

#include <pthread.h>

#include <future>
#include <list>

namespace crossdock::cpu {

using namespace std::chrono_literals;

void Minder::mind(const std::function<void()>& callback, Clock::duration patience, Relief relief) {
  const auto charge = std::make_shared<Charge>(std::move(relief));
  const auto due = Clock::now() + patience;
  std::unique_lock lock(mutex_);
  charges_.emplace(due, charge);
  if (!watcher_.joinable()) {
    watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
  } else if (due < next_look_) {
    next_look_ = due;
    sooner_.notify_all();
  }
  lock.unlock();
  callback();
  charge->returned = true;
  lock.lock();
  std::erase_if(charges_, [&](const auto& entry) { return entry.second == charge; });
}

void Minder::stop() {
  // Joined after the lock is gone.
  std::jthread watcher;
  const std::scoped_lock lock(mutex_);
  watcher = std::move(watcher_);
}

void Minder::watch(const std::stop_token& stop) {
  pthread_setname_np(pthread_self(), "crossdock-mind");
  auto stand_in = [this, stop](const std::shared_ptr<Charge>& charge) {
    on_thread_();
    for (Backoff backoff(/*crowded=*/true); !charge->returned && !stop.stop_requested();) {
      if (charge->relief()) {
        backoff = Backoff(/*crowded=*/true);
      } else {
        backoff.pause();
      }
    }
  };
  std::list<std::future<void>> stand_ins;
  while (!stop.stop_requested()) {
    stand_ins.remove_if([](const auto& each) { return each.wait_for(0s) == std::future_status::ready; });
    std::unique_lock lock(mutex_);
    const auto now = Clock::now();
    while (!charges_.empty() && charges_.begin()->first <= now) {
      stand_ins.push_back(
          std::async(std::launch::async, stand_in, charges_.extract(charges_.begin()).mapped()));
    }
    // A look that is due stays so after its callback has returned, which spares the next ones a wake-up.
    const auto planned = !charges_.empty()  ? charges_.begin()->first
                         : next_look_ > now ? next_look_
                                            : now + 1h;
    next_look_ = planned;
    sooner_.wait_until(lock, stop, planned, [&] { return next_look_ < planned; });
  }
}

}  // namespace crossdock::cpu
