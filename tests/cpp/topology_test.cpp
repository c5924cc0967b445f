#include "kernels/topology.h"

#include <catch2/catch.hpp>

#include "algorithms/far_lanes.h"
#include "algorithms/row_chunks.h"

namespace crossdock::test {
namespace {

std::vector<gpu::Seat> seats(int ranks, int gpus) {
  std::vector<gpu::Seat> seats(ranks, {{}, 132, 7, 50 * kMiB, 0, true, true});
  for (int rank = 0; rank < ranks; ++rank) {
    seats[rank].uuid[0] = static_cast<char>(rank % gpus);
  }
  return seats;
}

TEST_CASE("the default SM budget leaves room for several operations") {
  const int ranks = GENERATE(1, 2, 8, 24);
  const int gpus = GENERATE(1, 8);
  const int budget = gpu::sm_budget(seats(ranks, gpus), 0);
  CHECK(budget >= 1);
  CHECK(budget * ceil_div(ranks, gpus) * gpu::kConcurrentOperations <= 132);
}

// By a rank that talks on all of `lanes`.
uint64_t bytes_ahead(const Geometry& geometry, Allowance allowance, uint32_t lanes) {
  const uint32_t slot = geometry.fit_slot(allowance.slot, lanes);
  return uint64_t{geometry.flight(allowance, slot, lanes, UINT64_MAX).lag} * slot * lanes;
}

// docs/performance.md has the arithmetic.
TEST_CASE("the defaults keep NVLink and a NIC full") {
  const int ranks = GENERATE(2, 4, 8, 72);
  const Geometry near = gpu::geometry_for(seats(ranks, ranks), 64 * kMiB, false, {});
  CHECK(near.executors * near.ring.slot == 6272 * kKiB);
  CHECK(near.executors * near.fit_slot(near.inboxes.slot, ranks + 1) == 3136 * kKiB);
  CHECK(bytes_ahead(near, near.ring, 1) >= 5600 * kKiB);
  CHECK(bytes_ahead(near, near.inboxes, ranks + 1) >= 9 * kMiB);

  const int hosts = GENERATE(2, 8, 32);
  std::vector<std::string> places(size_t{8} * hosts);
  for (size_t rank = 0; rank < places.size(); ++rank) {
    places[rank] = text(rank / 8);
  }
  const Atlas atlas(places);
  const Geometry far = gpu::geometry_for(seats(atlas.ranks(), atlas.ranks()), 64 * kMiB, false, {})
                           .across_hosts(atlas, 0, gpu::far_lanes(64 * kMiB));
  CHECK(bytes_ahead(far, far.ring, atlas.most_lanes()) >= 2 * kMiB);
  CHECK(bytes_ahead(far, far.ring, Funnel::lanes(atlas)) >= 2 * kMiB);
}

TEST_CASE("lanes fit the window at every limit") {
  const int ranks = GENERATE(1, 3, 8, kMaxSeats);
  const uint64_t window = GENERATE(as<uint64_t>{}, kMinWindowBytes, 64 * kMiB, kMaxWindowBytes);
  const int top_k = GENERATE(1, 22, kMaxTopK);
  const uint64_t row_bytes = GENERATE(0, 2, 9558, 14336, 28674, 1'000'000);
  const bool combines = GENERATE(false, true);
  CAPTURE(ranks, window, top_k, row_bytes, combines);

  const Geometry geometry = gpu::geometry_for(seats(ranks, 8), window, false, {});
  const Plan plan{.placement = {kMaxExperts, ranks}, .top_k = top_k, .tokens = 0, .most_tokens = 5000};
  const Allowance allowance = combines ? geometry.inboxes.times(Batch::kRows) : geometry.ring;
  const uint32_t lanes = combines ? ranks : 1;
  const RowChunks chunks(geometry, allowance, plan, row_bytes, combines ? 4 : 16, lanes, {});
  const Flight flight = geometry.flight(allowance, chunks.slot_bytes(), lanes, chunks.count());
  const RowChunk first = chunks.at(0, chunks.reach(plan.most_tokens));
  const RowChunk last = chunks.at(chunks.pieces() - 1, chunks.reach(plan.most_tokens));

  CHECK(flight.lag < flight.depth);
  CHECK(uint64_t{flight.depth} * chunks.slot_bytes() * lanes <= geometry.layout.payload_bytes());
  CHECK(first.tokens * top_k <= Batch::kLinks);
  CHECK((combines ? 1 : first.tokens) * round_up(first.bytes, kVectorBytes) <= kScratchBytes);
  CHECK(last.column + last.bytes == row_bytes);
}

TEST_CASE("lanes between hosts fit the smallest window that is allowed") {
  const int ranks = GENERATE(2, 32, kMaxRanks);
  const int seats_each = GENERATE(5, kMaxSeats);
  const int top_k = GENERATE(1, kMaxTopK);
  const uint64_t row_bytes = GENERATE(0, 2, 9558, 1'000'000);
  const bool combines = GENERATE(false, true);
  CAPTURE(ranks, seats_each, top_k, row_bytes, combines);

  // A host of one rank is the worst case: it is everybody's gateway.
  std::vector<std::string> places(ranks);
  for (int rank = 1; rank < ranks; ++rank) {
    places[rank] = text(rank / seats_each);
  }
  const Atlas atlas(places);
  const uint64_t window = greater(ranks * kMinWindowBytesPerRank, kMinWindowBytes);
  const Geometry geometry =
      gpu::geometry_for(seats(ranks, 8), window, false, {}).across_hosts(atlas, 0, gpu::far_lanes(window));
  const Plan plan{.placement = {kMaxExperts, ranks}, .top_k = top_k, .tokens = 0, .most_tokens = 5000};
  const uint32_t lanes = combines ? Funnel::lanes(atlas) : atlas.most_lanes();
  const RowChunks chunks(geometry, geometry.ring, plan, row_bytes, combines ? 4 : 16, lanes, {});
  const Flight flight = geometry.flight(geometry.ring, chunks.slot_bytes(), lanes, chunks.count());
  const RowChunk first = chunks.at(0, chunks.reach(plan.most_tokens));

  CHECK(flight.lag < flight.depth);
  CHECK(uint64_t{flight.depth} * chunks.slot_bytes() * lanes <= window / 2);
  CHECK(first.tokens * (first.bytes + round_up(top_k * (combines ? 4 : 16), kVectorBytes)) <=
        chunks.slot_bytes());
  CHECK(geometry.fit_slot(geometry.ring.slot, Funnel::lanes(atlas) + atlas.most_lanes()) > 0);
}

}  // namespace
}  // namespace crossdock::test
