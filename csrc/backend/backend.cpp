#include "backend/backend.h"

#include <Python.h>
#include <c10/util/ScopeExit.h>

#include <numeric>

namespace crossdock {
namespace {

// A store outlives its groups, and a new group may get the prefix of an old one. So keys carry
// the job's attempt, and how many groups this rank has made under the prefix.
std::string fresh_key(const BoundedStore& store, const std::string& attempt, int rank) {
  const std::string prefix = text("crossdock/", attempt);
  return text(prefix, "/", store.increment(text(prefix, "/groups/", rank)));
}

// Every Backend that may still be alive. Never destroyed, because a process may exit in any order.
struct Registry {
  std::mutex mutex;
  std::map<int64_t, c10::weak_intrusive_ptr<Backend>> backends;
  int64_t next_id = 0;
};

Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

c10::intrusive_ptr<Backend> Backend::create(const Charter& charter) {
  auto backend = c10::make_intrusive<Backend>(charter);
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().backends, [](const auto& entry) { return entry.second.expired(); });
  backend->id_ = registry().next_id++;
  registry().backends.emplace(backend->id_, backend);
  return backend;
}

c10::intrusive_ptr<Backend> Backend::with_id(int64_t id) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().backends.find(id);
  auto backend = found != registry().backends.end() ? found->second.lock() : nullptr;
  TORCH_CHECK(backend, "this crossdock group has been destroyed");
  return backend;
}

void Backend::shut_down_all(bool abort) {
  std::vector<c10::intrusive_ptr<Backend>> alive;
  {
    const std::scoped_lock lock(registry().mutex);
    for (const auto& [id, weak] : std::exchange(registry().backends, {})) {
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

Backend::Backend(const Charter& charter)
    : c10d::Backend(charter.roster.rank, charter.roster.size()),
      options_(c10::make_intrusive<Options>(kBackendName, charter.timeout)),
      settings_(charter.settings),
      attempt_(charter.attempt),
      process_(this_process()) {
  TORCH_CHECK_VALUE(size_ <= kMaxRanks, "a crossdock group has at most ", kMaxRanks, " ranks, not ", size_);
  const Roster& roster = charter.roster;
  options_->group_name = roster.group;
  options_->global_ranks_in_group.assign(roster.global_ranks.begin(), roster.global_ranks.end());

  meeting_ = {std::make_shared<TorchStore>(charter.store), "", roster, charter.timeout, settings_.host_id};
  const BoundedStore store = bounded_store();
  meeting_.key = fresh_key(store, attempt_, rank_);
  meeting_.lookout = std::make_shared<Lookout>(Lookout::Place{meeting_.store, meeting_.key}, roster,
                                               meeting_.alarm, settings_, charter.world);
  meeting_.lookout->publish(store, address_towards_store(settings_, meeting_.store->host()));
  world_ = charter.is_world ? meeting_.lookout : charter.world;
  queues_.push_back(make_cpu_queue(meeting_for("cpu"), settings_));
  if (auto cuda = make_cuda_queue(meeting_for("cuda"), settings_)) {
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

Meeting Backend::meeting_for(const std::string& purpose) const {
  Meeting meeting = meeting_;
  meeting.key += "/" + purpose;
  meeting.timeout = options_->timeout;
  return meeting;
}

BoundedStore Backend::bounded_store() const {
  return {meeting_.store, meeting_.roster.group,
          [deadline = Clock::now() + options_->timeout, began_ns = host_nanoseconds()] {
            return Clock::now() > deadline || is_interrupted(began_ns);
          }};
}

// Not on the store that PyTorch offers. Its prefix may be shared by the parts of one split, or differ between
// ranks that belong to different numbers of groups.
Backend::Charter Backend::charter_of_part(const std::string& name, const std::vector<int>& ranks) const {
  Roster roster{name, static_cast<int>(std::ranges::find(ranks, rank_) - ranks.begin()), {}, {}};
  for (const int rank : ranks) {
    TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "a split has rank ", rank, ", but its parent has ", size_,
                      " ranks");
    roster.global_ranks.push_back(meeting_.roster.global_ranks[rank]);
  }
  const Meeting place = meeting_for(text("part/", std::hash<std::string>{}(c10::Join(" ", ranks))));
  return {TorchStore::keys_of(place), roster, options_->timeout, settings_, attempt_, world_};
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  Charter charter = charter_of_part(options->group_name, ranks);
  charter.timeout = options->timeout;
  return charter.roster.rank < charter.roster.size() ? create(charter) : nullptr;
}

c10::intrusive_ptr<c10d::Backend> Backend::shrink(const std::vector<int64_t>& excluded, int /*flags*/,
                                                  const c10::intrusive_ptr<Options>& options) {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (std::ranges::count(excluded, rank) == 0) {
      ranks.push_back(rank);
    }
  }
  Charter charter = charter_of_part(meeting_.roster.group + "'", ranks);
  TORCH_CHECK_VALUE(charter.roster.rank < charter.roster.size(), "a rank cannot exclude itself");
  charter.timeout = options ? options->timeout : charter.timeout;
  // PyTorch numbers the ranks of a shrunken default group afresh.
  if (world_ == meeting_.lookout) {
    std::ranges::iota(charter.roster.global_ranks, 0);
    charter.world = nullptr;
    charter.is_world = true;
  }
  return create(charter);
}

bool Backend::in_forked_child() const { return this_process() != process_; }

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
  // Only here, where every rank has waited for the same work, would all raise at the same call.
  if (const auto engine = queues_.back()->engine()) {
    engine->check_admission();
  }
}

// A message that is on its way would be lost with its window.
bool Backend::all_messages_are_matched() {
  Meeting meeting = meeting_for(text("release/", releases_++));
  meeting.occasion = "crossdock.release";
  Mesh mesh(meeting);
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

std::string Backend::status(uint32_t recent) {
  TORCH_CHECK(!in_forked_child(), "a crossdock group cannot be used from a forked process");
  TORCH_CHECK(!closed_, "this crossdock group has been destroyed");
  return meeting_.lookout->view(bounded_store(), recent);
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
    const Roster roster = meeting_.lookout->with_hosts(meeting_.roster);
    const Error error = roster.error(text(roster.describe({rank_}), " aborted the group"), {rank_});
    const std::optional<Error> setback = meeting_.lookout->setback();
    meeting_.alarm->raise(setback ? caused_by(error, *setback) : error);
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
  meeting_.lookout->retire();
}

}  // namespace crossdock
