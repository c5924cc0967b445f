#include "kernels/engine.h"

#include <algorithm>
#include <filesystem>

#include "kernels/memory.h"
#include "kernels/topology.h"
#include "transport/cuda_calls.h"
#include "transport/cuda_windows.h"

namespace crossdock::gpu {
namespace {

Seat take_seat(int device, const Settings& settings) {
  cudaDeviceProp gpu{};
  CROSSDOCK_CUDA_CALL(cudaGetDeviceProperties, &gpu, device);
  int mps = 0;
  CROSSDOCK_CUDA_CALL(cudaDeviceGetAttribute, &mps, cudaDevAttrMpsEnabled, device);
  return {.uuid = std::to_array(gpu.uuid.bytes),
          .sms = gpu.multiProcessorCount,
          .teams_per_sm = load_kernels(gpu),
          .cache_bytes = gpu.l2CacheSize,
          .wanted_sms = settings.num_sms,
          .concurrent = mps != 0,
          .peer_access = settings.peer_access};
}

// In sysfs, with links resolved, or nothing.
std::string pci_path(int device) {
  std::array<char, 32> id{};
  cudaDeviceGetPCIBusId(id.data(), id.size(), device);
  std::ranges::transform(id, id.begin(), [](unsigned char c) { return std::tolower(c); });
  std::error_code ignored;
  return std::filesystem::canonical(text("/sys/bus/pci/devices/", id.data()), ignored);
}

// Has the proxy poll for as long as the graph that `stream` is captured in, or an instance of it, lasts.
void poll_while_graph_lasts(cudaStream_t stream, const std::shared_ptr<std::atomic<int>>& graphs) {
  using Kept = std::shared_ptr<std::atomic<int>>;
  cudaStreamCaptureStatus status{};
  cudaGraph_t graph = nullptr;
  CROSSDOCK_CUDA_CALL(cudaStreamGetCaptureInfo, stream, &status, nullptr, &graph);
  auto forget = [](void* pointer) { --**std::unique_ptr<Kept>(static_cast<Kept*>(pointer)); };
  cudaUserObject_t object = nullptr;
  CROSSDOCK_CUDA_CALL(cudaUserObjectCreate, &object, new Kept(graphs), forget, 1,
                      cudaUserObjectNoDestructorSync);
  ++*graphs;
  CROSSDOCK_CUDA_CALL(cudaGraphRetainUserObject, graph, object, 1, cudaGraphUserObjectMove);
}

}  // namespace

void alert_proxy(CommandQueue& commands, Doorbell& doorbell, Port* port, int track, const Context& context,
                 cudaStream_t stream) {
  if (!context.far.captured) {
    store_flag(commands.launched[track], context.launch);
  } else if (port != nullptr) {
    poll_while_graph_lasts(stream, port->graphs());
  }
  doorbell.ring();
}

Engine::Engine(const Meeting& meeting, const Settings& settings, int device, cudaStream_t stream)
    : stream_(stream), ending_(settings.on_error == OnError::kExit ? Ending::kHold : Ending::kPoison) {
  Mesh mesh(meeting);
  Seat seat{};
  mesh.require([&] {
    allocate_private_memory(settings.first_sequence);
    seat = take_seat(device, settings);
  });
  const std::vector<Seat> seats = mesh.gather(seat);
  grid_ = {sm_budget(seats, meeting.roster.rank), seat.teams_per_sm, settings.bulk_copies};

  std::optional<Network> network;
  std::unique_ptr<Port> port;
  uint64_t bytes = agree_on_window_bytes(mesh, settings.window_bytes, kDefaultGpuWindowBytes);
  auto lay_out = [&](bool in_host_memory) {
    geometry_ = geometry_for(seats, bytes, in_host_memory, settings);
    if (network) {
      geometry_ = geometry_.across_hosts(*mesh.atlas(), meeting.roster.rank, far_lanes(bytes));
    }
  };
  if (mesh.spans_hosts()) {
    network.emplace(mesh, settings, pci_path(device));
  }
  lay_out(/*in_host_memory=*/false);
  if (network) {
    boards_ = share_pinned_windows(mesh, geometry_.layout.board_bytes());
    mesh.require([&] { allocate_fabric(*mesh.atlas()); });
  }

  bool in_gpu_memory = std::ranges::all_of(seats, &Seat::peer_access) &&
                       (!network || network->uses_verbs()) && try_gpu_windows(mesh, bytes, device, settings);
  if (in_gpu_memory && network) {
    std::byte* mine = windows_.for_nic + (mesh.seat() * bytes);
    const Descriptor dma_buf = export_dma_buf(mine, bytes);
    // try_gpu_windows has left the same fresh word at the start of every window.
    auto landed = [&] {
      std::array<uint64_t, (kProbeOffset / sizeof(uint64_t)) + 1> words{};
      copy_and_wait(words.data(), mine, sizeof words, stream_);
      return words.front() == words.back();
    };
    port = network->try_gpu_memory(
        {windows_, boards_, commands_, dma_buf.get(), needs_rdma_flush(device), landed});
    in_gpu_memory = port != nullptr;
  }
  if (!in_gpu_memory) {
    bytes = agree_on_window_bytes(mesh, settings.window_bytes, kDefaultHostWindowBytes);
    lay_out(/*in_host_memory=*/true);
    windows_ = share_pinned_windows(mesh, bytes);
    port = network ? network->open({windows_, boards_, commands_}) : nullptr;
  }
  network_ = network ? network->name() : nullptr;
  start(std::move(mesh), std::move(port), atlas_.get(), /*on_gpu=*/true, settings);
  set_timeout(meeting.timeout);
}

void Engine::allocate_fabric(const Atlas& atlas) {
  commands_ = allocate_pinned<CommandQueue>();
  atlas_ = allocate_on_gpu<Atlas>(1);
  copy_and_wait(atlas_.get(), &atlas, sizeof atlas, stream_);
}

void Engine::allocate_private_memory(uint64_t first_sequence) {
  status_ = allocate_pinned<Status>();
  tables_ = allocate_on_gpu<Span>(size_t{2} * kMaxRanks);
  progress_ = allocate_on_gpu<Progress>(1);
  Progress progress{};
  progress.sequence = first_sequence;
  copy_and_wait(progress_.get(), &progress, sizeof progress, stream_);
}

bool Engine::try_gpu_windows(Mesh& mesh, uint64_t bytes, int device, const Settings& settings) {
  const std::optional<Windows> windows = share_gpu_windows(mesh, bytes, device);
  if (!windows) {
    return false;
  }
  const Layout& layout = geometry_.layout;
  std::byte* first = windows->first.get();
  std::byte* mine = first + (mesh.seat() * bytes);
  // A mapping can succeed and still lose writes, as with PCIe access control. So try one. The value
  // is fresh, because new GPU memory may hold an earlier probe.
  const uint64_t probe = mesh.gather(host_nanoseconds())[0];
  mesh.require([&] {
    CROSSDOCK_CUDA_CALL(cudaMemsetAsync, mine, 0, bytes, stream_);
    CROSSDOCK_CUDA_CALL(cudaStreamSynchronize, stream_);
  });
  mesh.require([&] {
    launch_probe(first, bytes, mesh.seats(), mesh.seat(), layout.payload(),
                 settings.loses_peer_writes ? 0 : probe, stream_);
    CROSSDOCK_CUDA_CALL(cudaStreamSynchronize, stream_);
  });
  const bool lost =
      mesh.attempt([&] {
            std::vector<uint64_t> seen(mesh.seats());
            copy_and_wait(seen.data(), mine + layout.payload(), seen.size() * sizeof probe, stream_);
            if (std::ranges::count(seen, probe) != mesh.seats()) {
              throw Error("a peer's write was lost");
            }
          })
          .has_value();
  if (!lost) {
    windows_ = *windows;
  }
  return !lost;
}

void Engine::run(const Operation& operation, const Job& job) {
  monitor_->check();
  const bool host_waits = operation.signature.kind == Kind::kRoute;
  Port* port = monitor_->port();
  const bool captured = (host_waits || port != nullptr) && capture_of(stream_) != 0;
  if (host_waits && captured) {
    throw std::runtime_error(
        "dispatch cannot be captured in a CUDA graph without capacity=, because it reads back its number of "
        "rows");
  }
  Context context = context_for(operation, host_waits ? Ending::kReport : ending_);
  Span* table = tables_.get();
  for (Spans* spans : {&context.sent, &context.received}) {
    if (spans->table != nullptr && geometry_.ranks() <= std::ssize(spans->carried)) {
      std::copy_n(spans->table, geometry_.ranks(), spans->carried.begin());
      spans->carries_table = true;
    } else if (spans->table != nullptr) {
      upload(table, std::as_bytes(std::span(spans->table, geometry_.ranks())), stream_);
      spans->table = table;
      table += kMaxRanks;
    }
  }
  if (port != nullptr) {
    context.far.captured = captured;
    alert_proxy(*port->commands(), port->doorbell(), port, 0, context, stream_);
  }
  launch(context, job, grid_, stream_);
  if (host_waits) {
    await_report(context.launch);
  }
}

// The kernel keeps the deadline. The stream is asked only in case the kernel never runs.
void Engine::await_report(uint64_t launch) {
  for (Backoff backoff; load_flag(status_->reported) != launch;) {
    if (backoff.pause()) {
      const cudaError_t state = cudaStreamQuery(stream_);
      check_cuda(state == cudaErrorNotReady ? cudaSuccess : state, "earlier work on the stream");
    }
  }
  monitor_->check();
}

uint64_t Engine::peer_bytes_sent() {
  uint64_t bytes = 0;
  copy_and_wait(&bytes, &progress_->peer_bytes_sent, sizeof bytes, stream_);
  return bytes;
}

}  // namespace crossdock::gpu
