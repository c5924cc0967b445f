#include "cpu/worker.h"

#include <algorithm>
#include <optional>

namespace crossdock::cpu {

Worker::Turn::Turn(Worker& worker, uint64_t number) : worker_(worker) {
  std::unique_lock lock(worker.mutex_);
  // Bounded, because every earlier call has a deadline.
  worker.turn_ended_.wait(lock, [&] { return worker.serving_ == number; });
}

Worker::Turn::~Turn() {
  const std::scoped_lock lock(worker_.mutex_);
  ++worker_.serving_;
  worker_.turn_ended_.notify_all();
}

void Worker::stop() {
  std::unique_lock lock(mutex_);
  std::thread thread = std::move(thread_);
  lock.unlock();
  posted_.notify_all();
  if (thread.joinable()) {
    thread.join();
  }
  minder_.stop();
}

void Worker::mind(const std::function<void()>& callback, Clock::duration patience,
                  std::function<void()> fail) {
  minder_.mind(callback, patience, [this, fail = std::move(fail)] {
    std::unique_lock lock(mutex_);
    if (queue_.empty() && called_.empty()) {
      return false;
    }
    lock.unlock();
    fail();
    lock.lock();
    server_ = {};
    serve_through(UINT64_MAX, lock);
    posted_.notify_all();
    return true;
  });
}

uint64_t Worker::take_number() {
  std::unique_lock lock(mutex_);
  // A callback that calls the group holds up the very thread that must run the earlier calls.
  if (is_served_here()) {
    serve_through(UINT64_MAX, lock);
  }
  return next_number_++;
}

uint64_t Worker::post(std::function<void()> call, std::function<void()> afterwards) {
  std::unique_lock lock(mutex_);
  const uint64_t number = next_number_++;
  queue_.push_back({number, std::move(call), std::move(afterwards)});
  // Likewise, and the callback may go on to wait for this one.
  if (is_served_here()) {
    serve_through(number, lock);
    return number;
  }
  if (!thread_.joinable()) {
    thread_ = std::thread(&Worker::serve, this);
  }
  lock.unlock();
  posted_.notify_all();
  return number;
}

void Worker::help(uint64_t number) {
  std::unique_lock lock(mutex_);
  if (server_ == std::thread::id() || is_served_here()) {
    serve_through(number, lock);
    if (!queue_.empty() || !thread_.joinable()) {
      posted_.notify_all();
    }
  }
}

void Worker::serve() {
  on_thread_();
  std::unique_lock lock(mutex_);
  for (;;) {
    posted_.wait(lock, [&] {
      return queue_.empty() ? thread_.get_id() != std::this_thread::get_id() : server_ == std::thread::id();
    });
    if (queue_.empty()) {
      return;
    }
    serve_through(UINT64_MAX, lock);
  }
}

void Worker::serve_through(uint64_t number, std::unique_lock<std::mutex>& lock) {
  const bool in_callback = is_served_here();
  server_ = std::this_thread::get_id();
  for (;;) {
    // Others' callbacks wait until the one that is running has returned, because it may hold their locks.
    while (!in_callback && !called_.empty()) {
      conclude(called_.front().number, lock);
    }
    if (queue_.empty() || queue_.front().number > number) {
      break;
    }
    Posted next = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    {
      const Turn turn(*this, next.number);
      next.call();
    }
    lock.lock();
    called_.push_back(std::move(next));
  }
  if (in_callback) {
    conclude(number, lock);
  } else {
    server_ = {};
  }
}

void Worker::conclude(uint64_t number, std::unique_lock<std::mutex>& lock) {
  if (const auto found = std::ranges::find(called_, number, &Posted::number); found != called_.end()) {
    // Dropping what it holds may take the GIL, so that is outside the lock too.
    std::optional<Posted> posted = std::move(*found);
    called_.erase(found);
    lock.unlock();
    posted->afterwards();
    posted.reset();
    lock.lock();
  }
}

}  // namespace crossdock::cpu
