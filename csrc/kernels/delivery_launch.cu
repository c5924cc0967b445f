#include <algorithm>

#include "kernels/delivery_launch.h"
#include "kernels/ending.cuh"
#include "kernels/lone_warp.cuh"
#include "kernels/team.cuh"
#include "transport/cuda_calls.h"

namespace crossdock::gpu {
namespace {

constexpr int kMostTeams = 6;

using Words = std::array<uint64_t, 320>;

// The legs, and then the items.
struct Manifest {
  const uint64_t* table;  // where they do not fit here
  int legs;
  uint32_t word_count;
  Words words;
};

// A few short messages within a host.
struct Postcards {
  static constexpr int kMostChunks = 32;

  struct Chunk {
    uint8_t leg;
    uint8_t item;
    uint8_t ticket;
  };

  int leg_count;
  std::array<Chunk, kMostChunks> chunks;
  std::array<Delivery::Leg, 16> legs;
  std::array<Delivery::Item, 16> items;
};

__device__ __noinline__ void fail(const Context& context, Delivery delivery) {
  int i = delivery.legs() - 1;
  while (i > 0 && load_flag(delivery.leg(i).way.status().faulted) == 0) {
    --i;
  }
  end_in_failure(context, delivery, delivery.leg(i).way.status());
}

// One block, with a warp for each chunk. It has a fraction of the other kernel's instructions, which is what
// the time of so short a kernel goes into.
__global__ void __launch_bounds__(Postcards::kMostChunks* kWarp, 1)
    postcard_kernel(const __grid_constant__ Context context, const __grid_constant__ Postcards cards) {
  const Delivery delivery(cards.legs.data(), cards.leg_count, cards.items.data());
  const Postcards::Chunk chunk = cards.chunks[threadIdx.x / kWarp];
  const Delivery::Item& item = cards.items[chunk.item];
  const Way& way = delivery.leg(chunk.leg).way;
  // Every lane for itself, which costs less than passing it on.
  Delivery::Start start{};
  const Entry entry = delivery.enter(context, chunk.leg, start, /*claims=*/LoneWarp::lane() == 0);
  const Piece piece = way.piece(item.span, chunk.ticket - item.first_chunk);
  if (const uint32_t at = LoneWarp::lane() * 2 * kSector; way.sends() && at < piece.bytes) {
    ptx::prefetch(piece.data + at);
    ptx::prefetch(piece.data + lesser(at + kSector, piece.bytes - 1));
  }
  LoneWarp warp(context, 0);
  const bool sound = LoneWarp::all(entry.admitted && !entry.failed) &&
                     delivery.run_chunk(warp, chunk.leg, chunk.item, chunk.ticket, start);
  const bool failed = __syncthreads_and(static_cast<int>(sound)) == 0;
  if (chunk.ticket == 0 && LoneWarp::lane() == 0) {
    delivery.leave(chunk.leg, start, failed);
  }
  if (failed) {
    fail(context, delivery);
  }
}

// Returns false if the batch does not suit that kernel.
bool launch_postcards(const Context& context, std::span<const Delivery::Leg> legs,
                      std::span<const Delivery::Item> items, cudaStream_t stream) {
  Postcards cards{.leg_count = static_cast<int>(legs.size())};
  if (items.size() > cards.items.size()) {
    return false;
  }
  uint32_t count = 0;
  for (uint32_t leg = 0, item = 0; item < items.size(); ++item) {
    leg += item > 0 && items[item].first_chunk == 0 ? 1 : 0;
    const Way& way = legs[leg].way;
    if (way.is_far() || !way.is_short(items[item].span.bytes) ||
        count + items[item].end_chunk - items[item].first_chunk > Postcards::kMostChunks) {
      return false;
    }
    for (uint32_t ticket = items[item].first_chunk; ticket < items[item].end_chunk; ++ticket) {
      cards.chunks[count++] = {static_cast<uint8_t>(leg), static_cast<uint8_t>(item),
                               static_cast<uint8_t>(ticket)};
    }
  }
  std::ranges::copy(legs, cards.legs.begin());
  std::ranges::copy(items, cards.items.begin());
  postcard_kernel<<<1, count * kWarp, 0, stream>>>(context, cards);
  check_cuda(cudaGetLastError(), "launching a kernel");
  return true;
}

// The block's last warp is the signaller, and the others form teams.
__global__ void __launch_bounds__((kMostTeams * kTeamThreads) + kWarp, 1)
    delivery_kernel(const __grid_constant__ Context context, const __grid_constant__ Manifest manifest,
                    bool bulk_copies) {
  extern __shared__ TeamMemory memories[];  // NOLINT(modernize-avoid-c-arrays)
  __shared__ Signaller signaller;
  __shared__ std::array<Delivery::Hand, kMostTeams> hands;
  __shared__ std::array<Delivery::Start, Delivery::kMostLegs> starts;
  __shared__ Words words;
  __shared__ Outcome outcome;
  // All at once, where following its pointers would miss the cache at every step.
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < manifest.word_count; i += blockDim.x) {
    words[i] = manifest.words[i];
  }
  signaller.reset();
  __syncthreads();
  const auto* legs =
      reinterpret_cast<const Delivery::Leg*>(manifest.table != nullptr ? manifest.table : words.data());
  const Delivery delivery(legs, manifest.legs, reinterpret_cast<const Delivery::Item*>(legs + manifest.legs));
  const int teams = static_cast<int>(blockDim.x / kTeamThreads);
  const bool signals = Stage::team() == teams;

  bool admitted = true;
  bool sound = true;
#pragma unroll 1
  for (int i = Stage::lane(); i < delivery.legs(); i += signals ? kWarp : kTeamThreads) {
    if (signals) {
      const Entry entry = delivery.enter(context, i, starts[i]);
      admitted = admitted && entry.admitted;
      sound = sound && !entry.failed;
    } else {
      const Delivery::Place place{(Stage::team() * gridDim.x) + blockIdx.x, teams * gridDim.x,
                                  gridDim.x == 1};
      delivery.deal(hands[Stage::team()], i, place);
    }
  }
  sound = __syncthreads_and(static_cast<int>(admitted && sound)) != 0;
  if (!sound) {
    if (__syncthreads_and(static_cast<int>(admitted)) == 0) {
      return fail(context, delivery);
    }
  } else if (signals) {
    signaller.serve(ExecutorBase(context, 0, 0), teams);
    // A launch that overlaps this one may have taken its tickets.
#pragma unroll 1
    for (int i = Stage::lane(); i < delivery.legs(); i += kWarp) {
      sound = sound && load_word(legs[i].progress->failed) == 0;
    }
  } else {
    Team team(context, 0, memories[Stage::team()], signaller, 0, bulk_copies);
    sound = delivery.run(team, hands[Stage::team()], starts.data());
    team.finish();
  }

  sound = __syncthreads_and(static_cast<int>(sound)) != 0;
  if (threadIdx.x == 0) {
    outcome = count_party(*legs[0].progress, gridDim.x, sound);
  }
  __syncthreads();
  if (outcome == Outcome::kOthersRunning) {
    return;
  }
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x); i < delivery.legs(); i += static_cast<int>(blockDim.x)) {
    delivery.leave(i, starts[i], outcome == Outcome::kFailed);
    if (const Way& way = delivery.leg(i).way; way.is_far() && !context.far.captured) {
      store_flag(way.commands()->finished[way.sends() ? 1 : 0], context.launch);
    }
  }
  if (outcome == Outcome::kFailed) {
    fail(context, delivery);
  }
}

}  // namespace

int load_delivery(const cudaDeviceProp& gpu) {
  cudaFuncAttributes attributes{};
  CROSSDOCK_CUDA_CALL(cudaFuncGetAttributes, &attributes, postcard_kernel);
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
  if (launch_postcards(context, legs, items, stream)) {
    return;
  }
  Manifest manifest{.table = nullptr, .legs = static_cast<int>(legs.size())};
  if (const size_t bytes = legs.size_bytes() + items.size_bytes(); bytes <= sizeof(Words)) {
    manifest.word_count = bytes / sizeof(uint64_t);
    auto* first = reinterpret_cast<std::byte*>(manifest.words.data());
    std::ranges::copy(std::as_bytes(items), std::ranges::copy(std::as_bytes(legs), first).out);
  } else {
    std::byte* table = allocate(bytes);
    upload(table, std::as_bytes(legs), stream);
    upload(table + legs.size_bytes(), std::as_bytes(items), stream);
    manifest.table = reinterpret_cast<const uint64_t*>(table);
  }
  uint64_t chunks = 0;
  for (const Delivery::Leg& leg : legs) {
    chunks += leg.chunks;
  }
  const auto wanted = static_cast<uint32_t>(lesser<uint64_t>(chunks, grid.sms * grid.teams_per_sm));
  // A few teams start and end sooner in one block.
  const uint32_t blocks = std::cmp_less_equal(wanted, grid.teams_per_sm) ? 1 : lesser(wanted, grid.sms);
  const uint32_t teams = ceil_div(wanted, blocks);
  delivery_kernel<<<blocks, (teams * kTeamThreads) + kWarp, teams * sizeof(TeamMemory), stream>>>(
      context, manifest, grid.bulk_copies);
  check_cuda(cudaGetLastError(), "launching a kernel");
}

}  // namespace crossdock::gpu
