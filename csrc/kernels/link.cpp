#include "kernels/link.h"

#include "kernels/memory.h"
#include "kernels/topology.h"

namespace crossdock::gpu {
namespace {

using namespace std::chrono_literals;

constexpr Layout kFootbridgeLayout = Layout::across_hosts(kMinWindowBytes, 2);
constexpr int kFootbridgeSms = 2;
// A host that ran on would queue all its work for the slow way, so once it lingers for the window.
constexpr uint64_t kMessagesBeforeLingering = 4;
constexpr Clock::duration kLongestLinger = 500ms;

}  // namespace

struct Link::Footbridge {
  alignas(Layout::kLine) std::array<std::byte, kFootbridgeLayout.window_bytes()> window;
  std::array<std::byte, kFootbridgeLayout.board_bytes()> board;
  CommandQueue commands;
  Status status;
};

Link::Link(const Pairing& pairing, int peer, Settings settings, Counters* counters, int device,
           cudaStream_t stream)
    : pairing_(pairing),
      peer_(peer),
      settings_(std::move(settings)),
      counters_(counters),
      device_(device),
      stream_(stream),
      roster_(pairing.meeting_with(peer, "").roster),
      footbridge_(allocate_pinned<Footbridge>()),
      page_(pairing.group().lookout->journal().watch(footbridge_->status, roster_, /*on_gpu=*/true)) {
  settings_.window_bytes = Pairing::kWindowBytes;
  thread_ = std::thread(&Link::connect, this);
  pairing_.group().alarm->add(*this);
}

Link::~Link() {
  has_sent_ = messages_[1] > 0;
  closed_ns_ = host_nanoseconds();
  thread_.join();
  pairing_.group().alarm->remove(*this);
}

void Link::end_waits() { store_flag(footbridge_->status.abort, 1); }

void Link::connect() {
  const Meeting& group = pairing_.group();
  bool connected = false;
  try {
    connected = connect_footbridge();
  } catch (const std::exception& error) {
    group.fail(pairing_.failure(peer_, error));
  }
  if (connected) {
    try {
      make_window();
    } catch (const SharedError& error) {
      group.fail(error);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The peer or the store has gone, which fails only a message that needs it.
    }
  }
  {
    const std::scoped_lock lock(mutex_);
    settled_ = true;
  }
  changed_.notify_all();
  // In place of a monitor.
  for (; !connected && closed_ns_ == 0; std::this_thread::sleep_for(20ms)) {
    if (load_flag(footbridge_->status.holding) != 0) {
      end_process(failure(), group);
    }
  }
}

bool Link::connect_footbridge() {
  Status& status = footbridge_->status;
  Alarm& alarm = *pairing_.group().alarm;
  auto give_up = [&] {
    publish_interrupt(status);
    date_stall(status.stall);
    if (load_flag(status.faulted) != 0) {
      std::ignore = failure();
    }
    const uint64_t closed = closed_ns_;
    const uint64_t patience = has_sent_ ? pairing_.group().timeout.count() : 0;
    return alarm.is_raised() ||
           (closed != 0 && (host_nanoseconds() - closed > patience || is_interrupted(closed)));
  };
  if (!pairing_.greet(peer_, give_up)) {
    return false;
  }
  Meeting meeting = pairing_.meeting_with(peer_, "footbridge");
  meeting.apart = true;
  meeting.abandoned = give_up;
  Mesh mesh(meeting);
  Settings over_tcp = settings_;
  over_tcp.network = NetworkChoice::kTcp;
  auto part = [&](auto& bytes) { return Windows{{footbridge_, bytes.data()}, bytes.size(), bytes.data()}; };
  auto port =
      Network(mesh, over_tcp, "")
          .open({part(footbridge_->window), part(footbridge_->board), {footbridge_, &footbridge_->commands}});
  auto monitor = std::make_unique<Monitor>(std::move(mesh), std::move(port), status, /*watch_kernels=*/true);
  const std::scoped_lock lock(mutex_);
  footbridge_monitor_ = std::move(monitor);
  return true;
}

void Link::make_window() {
  CROSSDOCK_CUDA_CALL(cudaSetDevice, device_);
  // Another thread may be capturing a graph.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  CROSSDOCK_CUDA_CALL(cudaThreadExchangeStreamCaptureMode, &mode);
  auto meeting = [&](const char* purpose) {
    Meeting pair = pairing_.meeting_with(peer_, purpose);
    pair.abandoned = [this] { return load_flag(footbridge_->status.departed[1 - roster_.rank]) != 0; };
    return pair;
  };
  auto engine = std::make_unique<Engine>(meeting("window"), settings_, device_, stream_);
  // Once they have met again, neither has a CUDA call left to make.
  Mesh mesh(meeting("switch"));
  const std::scoped_lock lock(mutex_);
  std::array<uint64_t, 2> theirs{};
  try {
    theirs = mesh.gather(messages_)[1 - roster_.rank];
  } catch (const Error& error) {
    // A peer that is only late may yet switch alone.
    if (mesh.time_left() <= 0s && !mesh.is_called_off()) {
      throw SharedError(error);
    }
    throw;
  }
  first_through_window_ = {greater(messages_[0], theirs[1]), greater(messages_[1], theirs[0])};
  engine_ = std::move(engine);
}

Link::Passage Link::next(bool sends, bool captured) {
  const int way = sends ? 1 : 0;
  std::unique_lock lock(mutex_);
  auto is_settled = [&] { return settled_; };
  if (captured) {
    // A replay is not counted, so it must come after the switch.
    if (!changed_.wait_for(lock, pairing_.group().timeout, is_settled) ||
        (engine_ && messages_[way] < first_through_window_[way])) {
      throw std::runtime_error(kNeedsWarmUp);
    }
  } else if (!settled_ && messages_[way] >= kMessagesBeforeLingering && !std::exchange(has_lingered_, true)) {
    changed_.wait_for(lock, kLongestLinger, is_settled);
  }
  if (messages_[way]++ >= first_through_window_[way]) {
    return {Way(engine_->station(), engine_->geometry(), sends), &counters_->through_window[way],
            engine_->monitor().port(), engine_->sms()};
  }
  Station station{footbridge_->board.data(), &counters_->footbridge, &footbridge_->status,
                  kFootbridgeLayout,         roster_.rank,           0};
  station.far = {.windows = footbridge_->window.data(), .commands = &footbridge_->commands};
  const Geometry geometry{.inboxes = far_lanes(kMinWindowBytes), .max_depth = UINT32_MAX};
  return {Way(station, geometry, sends), &counters_->over_footbridge[way],
          footbridge_monitor_ ? footbridge_monitor_->port() : nullptr, kFootbridgeSms};
}

std::vector<Monitor*> Link::monitors() {
  const std::scoped_lock lock(mutex_);
  std::vector<Monitor*> all{footbridge_monitor_.get(), engine_ ? &engine_->monitor() : nullptr};
  std::erase(all, nullptr);
  return all;
}

void Link::check() {
  for (Monitor* monitor : monitors()) {
    monitor->check();
  }
  if (load_flag(footbridge_->status.faulted) != 0) {
    throw failure();
  }
}

Error Link::failure() const {
  const Meeting& group = pairing_.group();
  return group.fail(explain(footbridge_->status.fault, group.lookout->with_hosts(roster_)));
}

void Link::drain() {
  for (Monitor* monitor : monitors()) {
    if (monitor->port() != nullptr) {
      monitor->port()->drain();
    }
  }
}

Traffic Link::traffic() {
  Counters counters{};
  copy_and_wait(&counters, counters_, sizeof counters, stream_);
  const std::scoped_lock lock(mutex_);
  Traffic traffic{.window_bytes = kMinWindowBytes + (engine_ ? Pairing::kWindowBytes : 0)};
  if (engine_ && engine_->network() != nullptr) {
    traffic.network_bytes_sent = engine_->network_bytes_sent() + footbridge_monitor_->port()->bytes_sent();
    traffic.network = engine_->network();
  } else {
    traffic.peer_bytes_sent =
        counters.over_footbridge[1].peer_bytes_sent + counters.through_window[1].peer_bytes_sent;
  }
  return traffic;
}

}  // namespace crossdock::gpu
