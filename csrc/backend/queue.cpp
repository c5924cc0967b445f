#include "backend/queue.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend/fusion.h"
#include "backend/torch_store.h"

namespace crossdock {

Call Errand::call(std::chrono::milliseconds timeout) const {
  Call call{"crossdock:send", c10d::OpType::SEND, tensor.device(), true, timeout, {tensor}, {tensor}};
  if (!sends) {
    call.title = peer == kAnyone ? "crossdock:recvAnySource" : "crossdock:recv";
    call.type = peer == kAnyone ? c10d::OpType::RECVANYSOURCE : c10d::OpType::RECV;
  }
  return call;
}

Envelope Errand::envelope() const { return Envelope::of(tensor.nbytes(), dtype_of(tensor), tag); }

Queue::Queue(Meeting meeting, Settings settings)
    : settings_(std::move(settings)), meeting_(std::move(meeting)) {}

WorkPtr Queue::submit_collective(Call call, std::vector<Request> requests) {
  return submit(std::move(call),
                [requests = std::move(requests)](Engine& engine) { perform_together(requests, engine); });
}

void Queue::finish(std::chrono::milliseconds /*timeout*/) {
  marker()();
  // A kernel may end before the proxy has sent its data.
  if (const auto current = engine(); current && current->monitor().port() != nullptr) {
    current->monitor().port()->drain();
  }
}

std::shared_ptr<Engine> Queue::engine() const {
  const std::scoped_lock lock(engine_mutex_);
  return engine_;
}

Meeting Queue::next_meeting(const Call& call) {
  Meeting meeting = meeting_;
  meeting.key += text("/", meetings_++);
  meeting.timeout = call.timeout;
  const std::string_view title = call.title;
  meeting.occasion +=
      text(" on ", call.device.is_cuda() ? "CUDA, " : "the CPU, ", title.substr(title.find(':') + 1), ",");
  return meeting;
}

Meeting Queue::meeting_of_pairs(std::chrono::milliseconds timeout) const {
  Meeting meeting = TorchStore::on_own_connection(meeting_);
  meeting.key += text("/pairs/", releases_.load());
  meeting.timeout = timeout;
  return meeting;
}

std::shared_ptr<Engine> Queue::make_engine(const Call& call, const MakeEngine& make) {
  std::shared_ptr<Engine> made;
  try {
    made = make(next_meeting(call));
  } catch (const SharedError&) {
    throw;
  } catch (const Error& error) {
    throw meeting_.fail(error);
  } catch (const std::exception& error) {
    // The others would wait for this rank until their deadline.
    throw fail_here(error.what());
  }
  const std::scoped_lock lock(engine_mutex_);
  engine_ = made;
  return made;
}

Error Queue::fail_here(const std::string& cause) const {
  const Roster roster = meeting_.lookout->with_hosts(meeting_.roster);
  return meeting_.fail(roster.error(text("on ", roster.describe({roster.rank}), ", ", cause), {roster.rank}));
}

void Queue::drop_engine(Messages messages) {
  releases_ += messages != Messages::kKeep ? 1 : 0;
  // Destroyed after the lock is gone: freeing GPU memory can wait for other groups' kernels.
  std::shared_ptr<Engine> dropped;
  const std::scoped_lock lock(engine_mutex_);
  dropped.swap(engine_);
}

void Queue::check() const {
  if (const auto current = engine()) {
    current->monitor().check();
  }
  meeting_.alarm->check();
}

void forget_in_flight(c10d::Work& work) {
  if (c10d::allow_inflight_collective_as_graph_input()) {
    c10d::unregister_work(WorkPtr::unsafe_reclaim_from_nonowning(&work));
  }
}

Error still_running(std::chrono::milliseconds timeout) {
  return Error(text("crossdock: the operation did not end within the ", timeout.count(),
                    " ms given to wait(); it is still running"));
}

#ifndef CROSSDOCK_WITH_CUDA
std::unique_ptr<Queue> make_cuda_queue(Meeting /*meeting*/, const Settings& /*settings*/) { return nullptr; }
#endif

}  // namespace crossdock
