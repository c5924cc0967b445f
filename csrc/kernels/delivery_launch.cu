#include <algorithm>

#include "kernels/delivery_launch.h"
#include "kernels/ending.cuh"
#include "kernels/team.cuh"
#include "transport/cuda_calls.h"

namespace crossdock::gpu {
namespace {

constexpr int kMostTeams = 6;

// The legs, and then the items.
struct Manifest {
  const std::byte* table;  // where they do not fit here
  int legs;
  alignas(16) std::array<std::byte, 2560> bytes;
};

// Every thread of the block that ends last. Returns whether any leg failed.
__device__ __forceinline__ bool conclude(const Context& context, const Delivery& delivery,
                                         const uint64_t* positions) {
  bool failed = false;
  for (int i = static_cast<int>(threadIdx.x); i < delivery.legs(); i += static_cast<int>(blockDim.x)) {
    failed = failed || load_word(delivery.leg(i).progress->failed) != 0;
  }
  failed = __syncthreads_or(static_cast<int>(failed)) != 0;
  for (int i = static_cast<int>(threadIdx.x); i < delivery.legs(); i += static_cast<int>(blockDim.x)) {
    delivery.leave(i, positions[i], failed);
    if (const Way& way = delivery.leg(i).way; way.is_far() && !context.far.captured) {
      store_flag(way.commands()->finished[way.sends() ? 1 : 0], context.launch);
    }
  }
  return failed;
}

__device__ __noinline__ void fail(const Context& context, Delivery delivery) {
  int i = delivery.legs() - 1;
  while (i > 0 && load_flag(delivery.leg(i).way.status().faulted) == 0) {
    --i;
  }
  end_in_failure(context, delivery, delivery.leg(i).way.status());
}

// The block's last warp is the signaller, and the others form teams.
__global__ void __launch_bounds__((kMostTeams * kTeamThreads) + kWarp, 1)
    delivery_kernel(const __grid_constant__ Context context, const __grid_constant__ Manifest manifest,
                    bool bulk_copies) {
  extern __shared__ TeamMemory memories[];  // NOLINT(modernize-avoid-c-arrays)
  __shared__ Signaller signaller;
  __shared__ std::array<Delivery::Hand, kMostTeams> hands;
  __shared__ std::array<uint64_t, Delivery::kMostLegs> positions;
  const auto* legs = reinterpret_cast<const Delivery::Leg*>(
      manifest.table != nullptr ? manifest.table : manifest.bytes.data());
  const Delivery delivery(legs, manifest.legs, reinterpret_cast<const Delivery::Item*>(legs + manifest.legs));
  const int teams = static_cast<int>(blockDim.x / kTeamThreads);
  const bool signals = Stage::team() == teams;

  bool admitted = true;
  bool sound = true;
#pragma unroll 1
  for (int i = Stage::lane(); i < delivery.legs(); i += signals ? kWarp : kTeamThreads) {
    if (signals) {
      const Entry entry = delivery.enter(context, i);
      positions[i] = entry.sequence;
      admitted = admitted && entry.admitted;
      sound = sound && !entry.failed;
    } else {
      delivery.deal(hands[Stage::team()], i, (Stage::team() * gridDim.x) + blockIdx.x, teams * gridDim.x);
    }
  }
  signaller.reset();
  if (__syncthreads_and(static_cast<int>(admitted && sound)) == 0) {
    if (__syncthreads_and(static_cast<int>(admitted)) == 0) {
      return fail(context, delivery);
    }
  } else if (signals) {
    signaller.serve(ExecutorBase(context, 0, 0), teams);
  } else {
    Team team(context, 0, memories[Stage::team()], signaller, 0, bulk_copies);
    delivery.run(team, hands[Stage::team()], positions.data());
    team.finish();
  }
  __syncthreads();
  const bool last =
      gridDim.x == 1 ||
      __syncthreads_or(static_cast<int>(threadIdx.x == 0 && add_ordered(legs[0].progress->parties_done, 1) ==
                                                                gridDim.x - 1)) != 0;
  if (last && conclude(context, delivery, positions.data())) {
    fail(context, delivery);
  }
}

}  // namespace

int load_delivery(const cudaDeviceProp& gpu) {
  cudaFuncAttributes attributes{};
  CROSSDOCK_CUDA_CALL(cudaFuncGetAttributes, &attributes, delivery_kernel);
  const size_t room = gpu.sharedMemPerBlockOptin - attributes.sharedSizeBytes;
  const int teams = lesser(static_cast<int>(room / sizeof(TeamMemory)), kMostTeams);
  CROSSDOCK_CUDA_CALL(cudaFuncSetAttribute, delivery_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                      teams * sizeof(TeamMemory));
  return teams;
}

void launch_delivery(const Context& context, std::span<const Delivery::Leg> legs,
                     std::span<const Delivery::Item> items, const Grid& grid, cudaStream_t stream,
                     const Allocate& allocate) {
  Manifest manifest{.table = nullptr, .legs = static_cast<int>(legs.size())};
  if (const size_t bytes = legs.size_bytes() + items.size_bytes(); bytes <= manifest.bytes.size()) {
    std::ranges::copy(std::as_bytes(items),
                      std::ranges::copy(std::as_bytes(legs), manifest.bytes.begin()).out);
  } else {
    std::byte* table = allocate(bytes);
    upload(table, std::as_bytes(legs), stream);
    upload(table + legs.size_bytes(), std::as_bytes(items), stream);
    manifest.table = table;
  }
  uint64_t chunks = 0;
  for (const Delivery::Leg& leg : legs) {
    chunks += leg.chunks;
  }
  const auto wanted = static_cast<uint32_t>(lesser<uint64_t>(chunks, grid.sms * grid.teams_per_sm));
  // A few teams start and end sooner in one block.
  const uint32_t blocks = wanted <= 2 && grid.teams_per_sm > 1 ? 1 : lesser(wanted, grid.sms);
  const uint32_t teams = ceil_div(wanted, blocks);
  delivery_kernel<<<blocks, (teams * kTeamThreads) + kWarp, teams * sizeof(TeamMemory), stream>>>(
      context, manifest, grid.bulk_copies);
  check_cuda(cudaGetLastError(), "launching a kernel");
}

}  // namespace crossdock::gpu
