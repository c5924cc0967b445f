#include "kernels/engine.h"

#include <algorithm>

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

template <class T>
std::shared_ptr<T> allocate_on_gpu(size_t count) {
  void* memory = nullptr;
  CROSSDOCK_CUDA_CALL(cudaMalloc, &memory, count * sizeof(T));
  return {static_cast<T*>(memory), cudaFree};
}

void copy_and_wait(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  CROSSDOCK_CUDA_CALL(cudaMemcpyAsync, to, from, bytes, cudaMemcpyDefault, stream);
  CROSSDOCK_CUDA_CALL(cudaStreamSynchronize, stream);
}

}  // namespace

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

  uint64_t bytes = agree_on_window_bytes(mesh, settings.window_bytes, kDefaultGpuWindowBytes);
  geometry_ = geometry_for(seats, bytes, /*in_host_memory=*/false, settings);
  if (!std::ranges::all_of(seats, &Seat::peer_access) || !try_gpu_windows(mesh, bytes, device)) {
    bytes = agree_on_window_bytes(mesh, settings.window_bytes, kDefaultHostWindowBytes);
    geometry_ = geometry_for(seats, bytes, /*in_host_memory=*/true, settings);
    windows_ = share_pinned_windows(mesh, bytes);
  }
  monitor_ = std::make_unique<Monitor>(std::move(mesh), *status_, /*watch_kernels=*/true);
  set_timeout(meeting.timeout);
}

void Engine::allocate_private_memory(uint64_t first_sequence) {
  void* status = nullptr;
  CROSSDOCK_CUDA_CALL(cudaHostAlloc, &status, sizeof(Status), cudaHostAllocMapped);
  status_.reset(new (status) Status{}, cudaFreeHost);
  tables_ = allocate_on_gpu<Span>(size_t{2} * kMaxRanks);
  progress_ = allocate_on_gpu<Progress>(1);
  Progress progress{};
  progress.sequence = first_sequence;
  copy_and_wait(progress_.get(), &progress, sizeof progress, stream_);
}

bool Engine::try_gpu_windows(Mesh& mesh, uint64_t bytes, int device) {
  const std::optional<Windows> windows = share_gpu_windows(mesh, bytes, device);
  if (!windows) {
    return false;
  }
  const Layout& layout = geometry_.layout;
  const int rank = mesh.roster().rank;
  std::byte* first = windows->first.get();
  // A mapping can succeed and still lose writes, as with PCIe access control. So try one. The value
  // is fresh, because new GPU memory may hold an earlier probe.
  const uint64_t probe = mesh.gather(host_nanoseconds())[0];
  mesh.require([&] {
    for (const uint64_t half : {0, 1}) {
      CROSSDOCK_CUDA_CALL(cudaMemsetAsync, first + layout.half(rank, half), 0, layout.control_bytes(),
                          stream_);
    }
    launch_probe(first, bytes, layout.ranks(), rank, layout.payload(), probe, stream_);
    CROSSDOCK_CUDA_CALL(cudaStreamSynchronize, stream_);
  });
  const bool lost = mesh.attempt([&] {
                          std::vector<uint64_t> seen(layout.ranks());
                          copy_and_wait(seen.data(), first + layout.half(rank, 0) + layout.payload(),
                                        seen.size() * sizeof probe, stream_);
                          if (std::ranges::count(seen, probe) != layout.ranks()) {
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
  const bool host_waits = std::holds_alternative<Route>(job);
  if (host_waits && capture_of(stream_) != 0) {
    throw std::runtime_error(
        "dispatch cannot be captured in a CUDA graph, because it reads back its number of rows");
  }
  Context context = context_for(operation, host_waits ? Ending::kReport : ending_);
  Span* table = tables_.get();
  for (Spans* spans : {&context.sent, &context.received}) {
    if (spans->table != nullptr) {
      upload(table, spans->table, geometry_.ranks(), stream_);
      spans->table = table;
      table += kMaxRanks;
    }
  }
  launch(context, job, grid_, stream_);
  if (host_waits) {
    await_report(context.launch);
  }
}

// The kernel keeps the deadline. The stream is asked only in case the kernel never runs.
void Engine::await_report(uint64_t launch) {
  constexpr int kPollsPerQuery = 256;
  Backoff backoff;
  for (int polls = 1; load_flag(status_->reported) != launch; ++polls) {
    if (backoff.pause() && polls % kPollsPerQuery == 0) {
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
