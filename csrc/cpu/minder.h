#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>

#include "core/deadline.h"

namespace crossdock::cpu {

// A user's callback may wait for something that only its own thread would do. When one outlasts its patience,
// another thread stands in until it has returned.
class Minder {
 public:
  // Does what the callback's thread cannot, and returns whether there was anything.
  using Relief = std::function<bool()>;

  // `on_thread` runs first on each thread that stands in.
  explicit Minder(std::function<void()> on_thread) : on_thread_(std::move(on_thread)) {}
  Minder(const Minder&) = delete;
  Minder& operator=(const Minder&) = delete;
  ~Minder() { stop(); }

  // Runs `callback` here. Neither function may throw.
  void mind(const std::function<void()>& callback, Clock::duration patience, Relief relief);

  // Ends the threads, until the next callback.
  void stop();

 private:
  struct Charge {
    Relief relief;
    std::atomic<bool> returned = false;
  };

  void watch(const std::stop_token& stop);

  const std::function<void()> on_thread_;
  std::mutex mutex_;
  std::condition_variable_any sooner_;
  std::multimap<Clock::time_point, std::shared_ptr<Charge>> charges_;  // by when their patience ends
  Clock::time_point next_look_;
  std::jthread watcher_;
};

}  // namespace crossdock::cpu
