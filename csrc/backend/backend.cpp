#include "backend/backend.h"

#include <Python.h>
#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <numeric>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

namespace crossdock {
namespace {

// A store outlives its groups, and a new group may get the prefix of an old one. So keys carry
// torchrun's attempt, and how many groups this rank has made under the prefix.
std::string fresh_key(c10d::Store& store, int rank) {
  const char* attempt = std::getenv("TORCHELASTIC_RESTART_COUNT");
  const std::string prefix = text("crossdock/", attempt != nullptr ? attempt : "0");
  return text(prefix, "/", store.add(text(prefix, "/groups/", rank), 1));
}

// Every Backend that may still be alive. Never destroyed, because a process may exit in any order.
struct Registry {
  std::mutex mutex;
  std::vector<c10::weak_intrusive_ptr<Backend>> backends;
};

Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

c10::intrusive_ptr<Backend> Backend::create(const c10::intrusive_ptr<c10d::Store>& store,
                                            const Roster& roster, std::chrono::milliseconds timeout,
                                            const Settings& settings) {
  auto backend = c10::make_intrusive<Backend>(store, roster, timeout, settings);
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().backends, [](const auto& weak) { return weak.expired(); });
  registry().backends.emplace_back(backend);
  return backend;
}

void Backend::shut_down_all(bool abort) {
  std::vector<c10::intrusive_ptr<Backend>> alive;
  {
    const std::scoped_lock lock(registry().mutex);
    for (const auto& weak : std::exchange(registry().backends, {})) {
      if (auto backend = weak.lock()) {
        alive.push_back(std::move(backend));
      }
    }
  }
  for (const auto& backend : alive) {
    if (abort) {
      backend->abort();
    }
  }
  for (const auto& backend : alive) {
    backend->shutdown();
  }
}

Backend::Backend(const c10::intrusive_ptr<c10d::Store>& store, const Roster& roster,
                 std::chrono::milliseconds timeout, const Settings& settings)
    : c10d::Backend(roster.rank, roster.size()),
      options_(c10::make_intrusive<Options>(kBackendName, timeout)),
      settings_(settings),
      roster_(roster),
      store_(std::make_shared<TorchStore>(store)),
      process_(getpid()) {
  TORCH_CHECK_VALUE(size_ <= kMaxRanks, "a crossdock group has at most ", kMaxRanks, " ranks, not ", size_);
  options_->group_name = roster.group;
  options_->global_ranks_in_group.assign(roster.global_ranks.begin(), roster.global_ranks.end());

  key_ = fresh_key(*store, rank_);
  auto meeting = [&](const char* device) {
    return Meeting{store_, text(key_, "/", device), roster, timeout, settings.host_id, alarm_};
  };
  queues_.push_back(make_cpu_queue(meeting("cpu"), settings));
  if (auto cuda = make_cuda_queue(meeting("cuda"), settings)) {
    queues_.push_back(std::move(cuda));
  }
  init();
}

Backend::~Backend() {
  Backend::shutdown();
  if (in_forked_child()) {
    // Their threads did not come along, and their CUDA handles are the parent's.
    for (auto& queue : queues_) {
      std::ignore = queue.release();
    }
  }
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  Roster roster{
      options->group_name, static_cast<int>(std::ranges::find(ranks, rank_) - ranks.begin()), {}, {}};
  for (const int rank : ranks) {
    TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "a split has rank ", rank, ", but its parent has ", size_,
                      " ranks");
    roster.global_ranks.push_back(static_cast<int>(options_->global_ranks_in_group[rank]));
  }
  if (roster.rank == roster.size()) {
    return nullptr;
  }
  // Not the store that PyTorch offers. Its prefix may be shared by the parts of one split, or differ between
  // ranks that belong to different numbers of groups.
  const auto own = c10::make_intrusive<c10d::PrefixStore>(
      text(key_, "/split/", std::hash<std::string>{}(c10::Join(" ", ranks))), store_->inner());
  return create(own, roster, options->timeout, settings_);
}

bool Backend::in_forked_child() const { return getpid() != process_; }

void Backend::check_usable() const {
  TORCH_CHECK(!in_forked_child(), "a crossdock group cannot be used from a forked process");
  for (const auto& queue : queues_) {
    queue->check();
  }
  TORCH_CHECK(!closed_, "this crossdock group has been destroyed");
}

Queue& Backend::queue_for(at::Device device) const {
  check_usable();
  TORCH_CHECK_VALUE(device.is_cpu() || device.is_cuda(), "crossdock takes CPU and CUDA tensors, not ",
                    device);
  TORCH_CHECK(device.is_cpu() || queues_.size() > 1,
              "Crossdock was built without CUDA, so reinstall it from source against this PyTorch "
              "with pip install --force-reinstall --no-cache-dir.");
  return device.is_cpu() ? *queues_.front() : *queues_.back();
}

Queue& Backend::admit(Call& call) {
  Queue& queue = queue_for(call.device);
  if (call.timeout.count() < 0) {
    call.timeout = options_->timeout;
  }
  ++calls_;
  return queue;
}

WorkPtr Backend::submit(Call call, Body body) {
  Queue& queue = admit(call);
  return join_batch(queue.submit(std::move(call), std::move(body)));
}

void Backend::reserve(at::Device device) {
  submit({"crossdock:reserve", c10d::OpType::UNKNOWN, device, false, c10d::kUnsetTimeout, {}, {}},
         [](Engine& /*engine*/) {});
}

void Backend::check() {
  check_usable();
  for (const auto& queue : queues_) {
    queue->finish(options_->timeout);
  }
  check_usable();
}

// A message that is on its way would be lost with its window.
bool Backend::all_messages_are_matched() {
  Mesh mesh(
      {store_, text(key_, "/release/", releases_++), roster_, options_->timeout, settings_.host_id, alarm_});
  const std::vector<uint64_t> balances = mesh.gather(message_balance_.load());
  return std::reduce(balances.begin(), balances.end()) == 0;
}

void Backend::release() {
  check();
  const auto messages = all_messages_are_matched() ? Queue::Messages::kAllMatched : Queue::Messages::kKeep;
  const Traffic before = stats();
  for (const auto& queue : queues_) {
    queue->release(messages, options_->timeout);
  }
  const Traffic after = stats();
  const std::scoped_lock lock(released_mutex_);
  released_.add({.peer_bytes_sent = before.peer_bytes_sent - after.peer_bytes_sent,
                 .network_bytes_sent = before.network_bytes_sent - after.network_bytes_sent});
}

Traffic Backend::stats() {
  TORCH_CHECK(!in_forked_child(), "a crossdock group cannot be used from a forked process");
  Traffic total;
  for (const auto& queue : queues_) {
    total.add(queue->traffic());
  }
  const std::scoped_lock lock(released_mutex_);
  total.add(released_);
  return total;
}

c10d::ErrorType Backend::getError() {
  try {
    for (const auto& queue : queues_) {
      queue->check();
    }
  } catch (const Error&) {
    return c10d::ErrorType::COMM_ERROR;
  }
  return c10d::ErrorType::SUCCESS;
}

void Backend::abort() {
  if (!in_forked_child()) {
    alarm_->raise(roster_.error(text(roster_.describe({rank_}), " aborted the group"), {rank_}));
  }
}

void Backend::shutdown() {
  if (in_forked_child() || closed_.exchange(true)) {
    return;
  }
  // The queues' threads need the GIL to end, and a group that Python collects is shut down with it held.
  PyThreadState* python = Py_IsInitialized() != 0 && PyGILState_Check() != 0 ? PyEval_SaveThread() : nullptr;
  const auto take_gil_back = c10::make_scope_exit([&] {
    if (python != nullptr) {
      PyEval_RestoreThread(python);
    }
  });
  for (const auto& queue : queues_) {
    queue->release(Queue::Messages::kAbandon, options_->timeout);
  }
}

}  // namespace crossdock
