#include <algorithm>
#include <cstring>

#include "algorithms/run.h"
#include "kernels/block.cuh"
#include "kernels/ending.cuh"
#include "kernels/launch.h"
#include "kernels/launching.cuh"
#include "kernels/lone_warp.cuh"
#include "kernels/team.cuh"
#include "transport/cuda_calls.h"

namespace crossdock::gpu {
namespace {

// Every thread of the block. `sound`: nothing of this thread's has failed.
template <class Algorithm>
__device__ __forceinline__ void conclude(const Context& context, const Algorithm& job, const Entry& entry,
                                         uint64_t peer_bytes_sent, bool sound) {
  if (peer_bytes_sent != 0) {
    add_relaxed(context.progress->peer_bytes_sent, peer_bytes_sent);
  }
  sound = __syncthreads_and(static_cast<int>(sound)) != 0;
  // By the last block's turn every peer has started, so a successor that takes SMs cannot keep one out.
  if (sound) {
    ptx::admit_successor();
  }
  const Outcome outcome =
      threadIdx.x == 0 ? leave(context, entry, gridDim.x, sound) : Outcome::kOthersRunning;
  if (outcome != Outcome::kOthersRunning && context.ending == Ending::kReport) {
    store_flag(context.status->reported, context.launch);
  }
  if (kIsFar<Algorithm> && outcome != Outcome::kOthersRunning && !context.far.captured) {
    store_flag(context.far.commands->finished[0], context.launch);
  }
  if (gridDim.x == 1 ? !sound : __syncthreads_or(static_cast<int>(outcome == Outcome::kFailed)) != 0) {
    end_in_failure(context, job, *context.status);
  }
}

// Its time is a few trips to L2, so whatever can share a trip does: the last warp sees to the fingerprints
// while the others move the data.
template <class Algorithm>
__global__ void __launch_bounds__(Block::kMostThreads + kWarp, 1)
    direct_kernel(const __grid_constant__ Context context, const __grid_constant__ Algorithm job) {
  __shared__ BlockMemory memory;
  __shared__ Entry entry;
  const bool clerks = Block::lane() >= Block::width();
  ptx::await_predecessor();
  if (Block::lane() == Block::width()) {
    memory.first_ticket = Block::first_ticket(context);
    entry = enter(context);
  } else if (const int64_t at = Block::lane() * kSector; at < job.leading_bytes()) {
    ptx::prefetch(context.sent.first.data + at);
  }
  __syncthreads();
  uint32_t ticket = memory.first_ticket;
  bool sound = entry.admitted && !entry.failed;
  uint64_t peer_bytes_sent = 0;
  if (!clerks) {
    Block block(context, entry.sequence, memory);
    // With a block for each task, none needs a second.
    for (; sound && ticket<job.tasks(); ticket = job.tasks()> gridDim.x ? block.claim() : job.tasks()) {
      sound = job.run(block, ticket);
    }
    peer_bytes_sent = block.peer_bytes_sent;
  } else {
    if (sound && ticket == 0) {
      LoneWarp clerk(context, entry.sequence);
      announce(clerk);
      sound = agree(clerk);
    }
    if (sound) {
      ptx::admit_successor();
    }
  }
  conclude(context, job, entry, peer_bytes_sent, sound);
}

// The block's last warp is the signaller, and the others form teams.
template <class Algorithm>
__global__ void __launch_bounds__((Team::kMostPerBlock * kTeamThreads) + kWarp, 1)
    team_kernel(const __grid_constant__ Context context, const __grid_constant__ Algorithm job,
                bool bulk_copies) {
  extern __shared__ TeamMemory memories[];  // NOLINT(modernize-avoid-c-arrays)
  __shared__ Signaller signaller;
  __shared__ Entry entry;
  const int teams = static_cast<int>(blockDim.x / kTeamThreads);
  const bool signals = Stage::team() == teams;
  uint32_t ticket = 0;
  ptx::await_predecessor();
  if (Stage::lane() == 0) {
    if (signals) {
      entry = enter(context);
    } else {
      ticket = add_relaxed(context.progress->next_ticket, 1);
    }
  }
  signaller.reset();
  __syncthreads();

  uint64_t peer_bytes_sent = 0;
  bool sound = entry.admitted && !entry.failed;
  if (sound) {
    if (signals) {
      signaller.serve(ExecutorBase(context, entry.sequence, 0), teams);
      // A launch that overlaps this one may have taken its tickets.
      sound = load_word(context.progress->failed) == 0;
    } else {
      Team team(context, entry.sequence, memories[Stage::team()], signaller, ticket, bulk_copies);
      sound = run_tasks(team, job);
      team.finish();
      peer_bytes_sent = team.peer_bytes_sent;
    }
  }
  conclude(context, job, entry, peer_bytes_sent, sound);
}

using SomeWords = std::array<uint64_t, 256>;

__global__ void upload_kernel(uint64_t* to, const __grid_constant__ SomeWords from) {
  to[threadIdx.x] = from[threadIdx.x];
}

__global__ void probe_kernel(std::byte* first, uint64_t stride, uint64_t value) {
  store_flag(*reinterpret_cast<uint64_t*>(first + (threadIdx.x * stride)), value);
}

template <class Algorithm>
  requires requires(Algorithm job) { job.packets_per_task(0); }
void launch_one(const Context& context, const Algorithm& job, const Grid& grid, cudaStream_t stream) {
  const uint32_t blocks = lesser(greater(job.tasks(), 1), grid.sms);
  const uint32_t packets = job.packets_per_task(context.layout.ranks());
  const uint32_t threads =
      lesser(round_up(greater(packets / kPacketsInFlight, 1), kWarp), Block::kMostThreads);
  launch_early<direct_kernel<Algorithm>>({blocks, threads + kWarp, 0, stream}, context, job);
}

template <class Algorithm>
void launch_one(const Context& context, const Algorithm& job, const Grid& grid, cudaStream_t stream) {
  // One more than the tasks, to check the fingerprints meanwhile.
  const uint32_t wanted = job.tasks() + 1;
  const uint32_t blocks = lesser(wanted, grid.sms);
  const uint32_t teams = lesser(ceil_div(wanted, blocks), grid.teams_per_sm);
  launch_early<team_kernel<Algorithm>>(
      {blocks, (teams * kTeamThreads) + kWarp, teams * sizeof(TeamMemory), stream}, context, job,
      grid.bulk_copies);
}

template <class... Algorithms>
int load_team_kernels(size_t shared_bytes, std::variant<Direct, Bundle, Algorithms...>* /*job*/) {
  const size_t fixed = std::max({load(team_kernel<Algorithms>).sharedSizeBytes...});
  const int teams =
      lesser(static_cast<int>((shared_bytes - fixed) / sizeof(TeamMemory)), Team::kMostPerBlock);
  (CROSSDOCK_CUDA_CALL(cudaFuncSetAttribute, team_kernel<Algorithms>,
                       cudaFuncAttributeMaxDynamicSharedMemorySize, teams * sizeof(TeamMemory)),
   ...);
  return teams;
}

}  // namespace

int load_kernels(const cudaDeviceProp& gpu) {
  cudaFuncAttributes unused{};
  const cudaError_t loaded = cudaFuncGetAttributes(&unused, probe_kernel);
  if (loaded != cudaSuccess && loaded != cudaErrorMemoryAllocation) {
    cudaGetLastError();
    const std::string found = text(gpu.major, ".", gpu.minor);
    const std::string remedy = gpu.major < 8
                                   ? "which is older than the 8.0 that it needs."
                                   : text("so reinstall it from source with TORCH_CUDA_ARCH_LIST=", found,
                                          " pip install --force-reinstall --no-cache-dir.");
    throw Error(text("Crossdock was built for the GPU architectures ", CROSSDOCK_ARCHITECTURES,
                     " and cannot run (", cudaGetErrorString(loaded), ") on this GPU of ", found, ", ",
                     remedy));
  }
  load(direct_kernel<Direct>);
  load(direct_kernel<Bundle>);
  load(upload_kernel);
  load_packing();
  load_census();
  return load_team_kernels(gpu.sharedMemPerBlockOptin, static_cast<Job*>(nullptr));
}

void launch(const Context& context, const Job& job, const Grid& grid, cudaStream_t stream) {
  std::visit([&](const auto& algorithm) { launch_one(context, algorithm, grid, stream); }, job);
}

void upload(void* to, std::span<const std::byte> from, cudaStream_t stream) {
  SomeWords some;
  for (size_t done = 0; done < from.size(); done += sizeof some) {
    const size_t now = lesser(from.size() - done, sizeof some);
    std::memcpy(some.data(), from.data() + done, now);
    upload_kernel<<<1, now / sizeof(uint64_t), 0, stream>>>(
        static_cast<uint64_t*>(to) + (done / sizeof(uint64_t)), some);
  }
}

void launch_probe(std::byte* windows, uint64_t window_bytes, int ranks, int rank, uint64_t offset,
                  uint64_t value, cudaStream_t stream) {
  probe_kernel<<<1, ranks, 0, stream>>>(windows + offset + (sizeof value * rank), window_bytes, value);
  check_cuda(cudaGetLastError(), "launching a kernel");
}

}  // namespace crossdock::gpu
