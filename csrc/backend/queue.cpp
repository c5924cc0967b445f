#include "backend/queue.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace crossdock {

Queue::Queue(Meeting meeting, Settings settings)
    : settings_(std::move(settings)), meeting_(std::move(meeting)) {}

std::shared_ptr<Engine> Queue::engine() const {
  const std::scoped_lock lock(engine_mutex_);
  return engine_;
}

std::shared_ptr<Engine> Queue::make_engine(std::chrono::milliseconds timeout, const MakeEngine& make) {
  Meeting meeting = meeting_;
  meeting.key += text("/", meetings_++);
  meeting.timeout = timeout;
  meeting.aborted = [this] { return aborted_.load(); };
  std::shared_ptr<Engine> made = make(meeting);
  {
    const std::scoped_lock lock(engine_mutex_);
    engine_ = made;
  }
  if (aborted_) {
    abort();
  }
  return made;
}

void Queue::drop_engine() {
  // Destroyed after the lock is gone: freeing GPU memory can wait for other groups' kernels.
  std::shared_ptr<Engine> dropped;
  const std::scoped_lock lock(engine_mutex_);
  dropped.swap(engine_);
}

void Queue::check() const {
  if (const auto current = engine()) {
    current->monitor().check();
  }
  if (aborted_) {
    throw abort_error();
  }
}

void Queue::abort() {
  aborted_ = true;
  if (const auto current = engine()) {
    current->monitor().fail(abort_error());
  }
}

Error Queue::abort_error() const {
  const Roster& roster = meeting_.roster;
  return roster.error(text(roster.describe({roster.rank}), " aborted the group"), {roster.rank});
}

void forget_in_flight(c10d::Work& work) {
  if (c10d::allow_inflight_collective_as_graph_input()) {
    c10d::unregister_work(WorkPtr::unsafe_reclaim_from_nonowning(&work));
  }
}

#ifndef CROSSDOCK_WITH_CUDA
std::unique_ptr<Queue> make_cuda_queue(Meeting /*meeting*/, const Settings& /*settings*/) { return nullptr; }
#endif

}  // namespace crossdock
