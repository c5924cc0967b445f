// A benchmark of the command queue and the proxy, with nothing behind them.
#include "algorithms/far_flags.h"
#include "kernels/command_rate.h"
#include "kernels/executor_base.cuh"
#include "kernels/memory.h"
#include "kernels/warp.cuh"
#include "transport/port.h"

namespace crossdock::gpu {
namespace {

// As in a dispatch on 16 SMs to eight other hosts: seven teams to an SM, and a lane for each host.
constexpr int kBlocks = 16;
constexpr int kWarps = 7;
constexpr int kHosts = 8;
constexpr int kRounds = 1000;
constexpr uint64_t kCommands = uint64_t{kBlocks} * kWarps * kHosts * kRounds;

class NullWire : public Wire {
 public:
  bool ready(int /*peer*/) override { return true; }
  void post(int /*peer*/, const Shipment& /*shipment*/) override {}
  void say_last_words(const std::string& /*words*/) override {}
  bool progress(Receiver& /*receiver*/, bool /*woken*/) override { return false; }
  [[nodiscard]] bool flushed() const override { return true; }
  [[nodiscard]] int descriptor() const override { return silent_.descriptor(); }

 private:
  Poller silent_;
};

__global__ void flood_kernel(const __grid_constant__ Context context) {
  KernelExecutor executor(context, 0);
  const int host = static_cast<int>(threadIdx.x % kWarp);
  bool ok = true;
  for (int round = 0; round < kRounds && __all_sync(kWholeWarp, static_cast<int>(ok)) != 0; ++round) {
    ok = host >= kHosts || post(executor, host, Notice{}, Cargo::plain(1));
  }
}

}  // namespace

double commands_per_second() {
  const auto queue = allocate_pinned<CommandQueue>();
  const auto status = allocate_pinned<Status>();
  const auto memory = allocate_pinned<std::array<std::byte, Layout::kLine>>();
  const auto progress = allocate_on_gpu<Progress>(1);
  CROSSDOCK_CUDA_CALL(cudaMemset, progress.get(), 0, sizeof(Progress));
  Port port({.window = {memory, memory->data()}, .commands = queue}, std::make_unique<NullWire>());
  const Station station{memory->data(), progress.get(), status.get(), {}, 0, 0, {.commands = queue.get()}};
  const Context context = make_context(station, {}, std::chrono::seconds(10), 1, Ending::kReport);
  *port.graphs() = 1;

  // The first run loads the kernel.
  Clock::duration elapsed{};
  for (const uint64_t runs : {1, 2}) {
    port.doorbell().ring();
    const auto started = Clock::now();
    flood_kernel<<<kBlocks, kWarps * kWarp>>>(context);
    CROSSDOCK_CUDA_CALL(cudaDeviceSynchronize);
    if (port.bytes_sent() != runs * kCommands * (1 + sizeof(Notice))) {
      throw Error("the proxy did not take every command");
    }
    elapsed = Clock::now() - started;
  }
  return kCommands / std::chrono::duration<double>(elapsed).count();
}

}  // namespace crossdock::gpu
