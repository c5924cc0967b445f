#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace crossdock::cpu {

// Runs calls one at a time, in the order in which they were made.
class Worker {
 public:
  Worker() = default;
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() { stop(); }

  // On the worker's thread, which starts when it is needed. `afterwards` runs once the turn has
  // passed on. Neither may throw.
  void post(std::function<void()> call, std::function<void()> afterwards);

  // On this thread, once all earlier calls have ended.
  template <class Call>
  void run_here(const Call& call) {
    const Turn turn(*this, take_number());
    call();
  }

  // Waits for the posted calls, and ends the thread.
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
  void serve_one(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable turn_ended_;
  std::condition_variable posted_;
  std::deque<Posted> queue_;
  uint64_t next_number_ = 0;
  uint64_t serving_ = 0;
  std::thread thread_;
};

}  // namespace crossdock::cpu
