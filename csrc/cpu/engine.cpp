#include "cpu/engine.h"

#include "algorithms/run.h"

namespace crossdock::cpu {
namespace {

constexpr uint32_t kTasksWorthHelpers = 32;

// Slots that are worth a system call, and few enough to stay in the cache.
constexpr Allowance kFarLanes{.slot = 128 * kKiB, .held = 6 * kMiB, .lead = 3 * kMiB};

Geometry geometry_for(uint64_t window_bytes, int ranks, const Settings& settings) {
  // Beyond a few cache lines, packets cost more than the flag that they save.
  constexpr uint32_t kDirectBytes = 128;
  constexpr uint32_t kSlotBytes = 64 * kKiB;
  return {.layout = Layout(window_bytes, ranks, kDirectBytes),
          .widest_row = kSlotBytes,
          .smallest_piece = Layout::kLine,
          .ring = {.slot = kSlotBytes, .held = 1 * kMiB, .lead = 256 * kKiB},
          .inboxes = {.slot = kSlotBytes, .held = 2 * kMiB, .lead = 1 * kMiB},
          .max_depth = settings.max_depth != 0 ? settings.max_depth : UINT32_MAX,
          .executors = 1,
          .direct_executors = 1};
}

// The caller may end the process next.
void await_shipments(Executor& ex) {
  CommandQueue& queue = *ex.context.far.commands;
  const uint64_t posted = ex.context.progress->commands_posted;
  if (load_flag(queue.settled) != posted) {
    store_word(queue.awaited, posted);
    ex.wake_proxy();
    await(ex, ex.rank(), [&] { return load_flag(queue.settled) == posted; });
  }
}

}  // namespace

Engine::Engine(const Meeting& meeting, const Settings& settings) {
  Mesh mesh(meeting);
  const uint64_t bytes = agree_on_window_bytes(mesh, settings.window_bytes, kDefaultHostWindowBytes);
  windows_ = share_host_windows(mesh, bytes);
  geometry_ = geometry_for(bytes, meeting.roster.size(), settings);
  progress_ = std::make_shared<Progress>();
  progress_->sequence = settings.first_sequence;
  status_ = std::make_shared<Status>();
  std::unique_ptr<Port> port;
  if (mesh.spans_hosts()) {
    geometry_ = geometry_.across_hosts(*mesh.atlas(), meeting.roster.rank, kFarLanes);
    boards_ = share_host_windows(mesh, geometry_.layout.board_bytes());
    Network network(mesh, settings, "");
    port = network.open({windows_, boards_, std::make_shared<CommandQueue>()});
    network_ = network.name();
  }
  const int ranks_here = mesh.is_one_machine() ? meeting.roster.size() : mesh.seats();
  crowded_ = ranks_here * (port ? 2 : 1) > usable_cores();
  crew_ = std::make_unique<Crew>(ranks_here * (port ? 2 : 1));
  workspaces_.resize(crew_->members());
  start(std::move(mesh), std::move(port), geometry_.atlas, /*on_gpu=*/false, settings);
  set_timeout(meeting.timeout);
}

void Engine::run(const Operation& operation, const Job& job) {
  monitor_->check();
  const Context context = context_for(operation, Ending::kReport);
  const Entry entry = enter(context);
  std::visit(
      [&](const auto& algorithm) {
        uint64_t result_bytes = 0;
        algorithm.for_each_result(context, [&](Span span) { result_bytes += span.bytes; });
        const bool streaming = result_bytes >= kStreamingBytes;
        auto take_part = [&](int member) {
          Executor executor(context, entry.sequence, workspaces_[member], {crowded_, streaming});
          run_tasks(executor, algorithm);
          if (streaming) {
            finish_streaming();
          }
          add_relaxed(progress_->peer_bytes_sent, executor.peer_bytes_sent);
        };
        algorithm.tasks() >= kTasksWorthHelpers ? crew_->share(take_part) : take_part(0);
      },
      job);
  if (context.far.commands != nullptr) {
    Executor executor(context, entry.sequence, workspaces_[0], {crowded_});
    await_shipments(executor);
  }
  if (leave(context, entry, 1, load_word(progress_->failed) == 0) == Outcome::kFailed) {
    monitor_->check();
  }
}

void Engine::pack(std::span<const Packing> packings, bool unpacks) {
  for (const Packing& packing : packings) {
    for (size_t row = 0; row < packing.rows; ++row) {
      std::byte* loose = packing.loose + (row * packing.bytes);
      std::byte* packed = packing.packed + (row * packing.pitch);
      std::copy_n(unpacks ? packed : loose, packing.bytes, unpacks ? loose : packed);
    }
  }
}

}  // namespace crossdock::cpu
