#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "cpu/minder.h"

namespace crossdock::cpu {

// Runs calls one at a time, in the order in which they were made.
class Worker {
 public:
  // `on_thread` runs first on each thread that it starts.
  explicit Worker(std::function<void()> on_thread = [] {}) : on_thread_(std::move(on_thread)) {}
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() { stop(); }

  // On the worker's thread, which starts when it is needed. `afterwards` runs once the turn has
  // passed on. Neither may throw. Returns the call's number.
  uint64_t post(std::function<void()> call, std::function<void()> afterwards);

  // Runs the posted calls up to `number` on this thread, unless another has begun to. For one that would
  // only wait, that is far quicker than waking the worker and being woken by it.
  void help(uint64_t number);

  // On this thread, once all earlier calls have ended.
  template <class Call>
  void run_here(const Call& call) {
    const Turn turn(*this, take_number());
    call();
  }

  // For the part of an `afterwards` that is a user's. If it keeps others waiting past `patience`, another
  // thread runs them, out of order. So `fail` comes first, and must make them fail.
  void mind(const std::function<void()>& callback, Clock::duration patience, std::function<void()> fail);

  // Waits for the posted calls, and ends the threads.
  void stop();

 private:
  class Turn {
   public:
    Turn(Worker& worker, uint64_t number);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Worker& worker_;
  };

  struct Posted {
    uint64_t number;
    std::function<void()> call;
    std::function<void()> afterwards;
  };

  uint64_t take_number();
  void serve();
  void serve_through(uint64_t number, std::unique_lock<std::mutex>& lock);
  void conclude(uint64_t number, std::unique_lock<std::mutex>& lock);
  [[nodiscard]] bool is_served_here() const { return server_ == std::this_thread::get_id(); }

  const std::function<void()> on_thread_;
  std::mutex mutex_;
  std::condition_variable turn_ended_;
  std::condition_variable posted_;
  std::deque<Posted> queue_;
  std::deque<Posted> called_;  // but for their `afterwards`
  uint64_t next_number_ = 0;
  uint64_t serving_ = 0;
  std::thread::id server_;  // one at a time, so that the `afterwards` are in order too
  std::thread thread_;
  Minder minder_{on_thread_};
};

}  // namespace crossdock::cpu
