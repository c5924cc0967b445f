// The real algorithms at a cluster's size, with threads as ranks.
#include <iostream>

#include "collectives.h"
#include "kernels/topology.h"
#include "layer.h"

namespace crossdock::test {
namespace {

constexpr int kSeats = 8;

Setup cluster_of(int ranks) {
  Setup setup{.ranks = ranks, .depth = 2};
  for (int rank = 0; rank < ranks; ++rank) {
    setup.hosts += static_cast<char>(rank / kSeats);
  }
  return setup;
}

void check_cluster(int ranks) {
  World world(cluster_of(ranks));
  on_threads(ranks, [&](int me) {
    check_collectives(world.member(me), {150});
    check_layers(world.member(me), {{.experts = 300, .top_k = 4, .hidden = 40, .most_tokens = 12}});
  });
}

TEST_CASE("256 ranks on 32 hosts", "[cluster]") { check_cluster(256); }

TEST_CASE("the most ranks", "[.limit]") { check_cluster(kMaxRanks); }

// Prints the counts behind the cost model in docs/network.md, per rank, with an H100's geometry.
TEST_CASE("the traffic of a decode step", "[.model]") {
  const int ranks = GENERATE(16, 32, 64, 128, 256);
  std::vector<gpu::Seat> seats(ranks, {.sms = 132, .teams_per_sm = 7, .cache_bytes = 50 << 20});
  for (int rank = 0; rank < ranks; ++rank) {
    std::memcpy(seats[rank].uuid.data(), &rank, sizeof rank);
  }
  World world(cluster_of(ranks), gpu::geometry_for(seats, kDefaultFarWindowBytes, false, {}),
              gpu::far_lanes(kDefaultFarWindowBytes));
  // 7168 channels in FP8 with their scales, and then in bfloat16, counted in floats.
  const Problem problem{
      .experts = 256, .top_k = 8, .hidden = (7168 + 224) / 4, .most_tokens = 128, .uniform = true};
  std::vector<std::unique_ptr<Layer>> layers(ranks);
  on_threads(ranks,
             [&](int me) { (layers[me] = std::make_unique<Layer>(world.member(me), problem))->spread(); });
  const Traffic dispatch = world.take_traffic();
  on_threads(ranks, [&](int me) { layers[me]->sum_zeros(7168 / 2); });
  const Traffic combine = world.take_traffic();
  for (const auto& [call, traffic] : {std::pair("dispatch", dispatch), std::pair("combine", combine)}) {
    std::cout << ranks << " ranks, " << call << ": " << traffic.bytes / ranks << " bytes, "
              << traffic.writes / ranks << " writes, " << traffic.notices / ranks << " commands\n";
    CHECK(traffic.bytes > 0);
  }
}

}  // namespace
}  // namespace crossdock::test
