#include "cpu/worker.h"

namespace crossdock::cpu {
namespace {

thread_local const Worker* worker_of_this_thread = nullptr;

}  // namespace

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
}

uint64_t Worker::take_number() {
  std::unique_lock lock(mutex_);
  // A callback that calls the group holds up the very thread that must run the earlier calls.
  while (worker_of_this_thread == this && !queue_.empty()) {
    serve_one(lock);
  }
  return next_number_++;
}

void Worker::post(std::function<void()> call, std::function<void()> afterwards) {
  const std::scoped_lock lock(mutex_);
  if (!thread_.joinable()) {
    thread_ = std::thread(&Worker::serve, this);
  }
  queue_.push_back({next_number_++, std::move(call), std::move(afterwards)});
  posted_.notify_all();
}

void Worker::serve() {
  worker_of_this_thread = this;
  std::unique_lock lock(mutex_);
  for (;;) {
    posted_.wait(lock, [&] { return !queue_.empty() || thread_.get_id() != std::this_thread::get_id(); });
    if (queue_.empty()) {
      return;
    }
    serve_one(lock);
  }
}

void Worker::serve_one(std::unique_lock<std::mutex>& lock) {
  {
    const Posted next = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    {
      const Turn turn(*this, next.number);
      next.call();
    }
    next.afterwards();
  }
  lock.lock();
}

}  // namespace crossdock::cpu
