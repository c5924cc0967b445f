#include "world.h"

namespace crossdock::test {
namespace {

using namespace std::chrono_literals;

bool all_reduce(World& world, int rank, size_t length, std::chrono::nanoseconds timeout = 60s) {
  std::vector<float> values(length);
  const Spans spans{{bytes_of(values), length * sizeof(float)}};
  const Operation operation{{Kind::kAllReduce, DType::kFloat32, ReduceOp::kSum, 0, 0, length}, spans, spans};
  return world.run(rank, operation,
                   choose_algorithm(world.geometry(rank), operation, {DType::kFloat32, ReduceOp::kSum}),
                   timeout);
}

const Roster& roster() {
  static const Roster roster{"g", 0, {10, 11, 12}, {"a", "a", "a"}};
  return roster;
}

TEST_CASE("every wait ends") {
  const size_t length = GENERATE(0, 4, 80, 5000);
  World world({.ranks = 3, .teams = 2, .lanes = 2, .hosts = GENERATE("", "aba")});
  auto fail_on_two_ranks = [&](std::chrono::nanoseconds timeout) {
    on_threads(2, [&](int rank) { expect(!all_reduce(world, rank, length, timeout), "a failure"); });
    return world.status(0).fault;
  };

  SECTION("at the deadline, blaming the rank that never came") {
    const Error error = explain(fail_on_two_ranks(500ms), roster());
    CHECK(error.ranks() == std::vector{12});
    CHECK_THAT(error.what(),
               Catch::Contains("rank 12 (host a) did not start operation 0, all_reduce(float32"));
  }
  SECTION("at the abort word") {
    world.status(0).abort = world.status(1).abort = 1;
    CHECK(fail_on_two_ranks(60s).cause == Cause::kAborted);
  }
  SECTION("when the peers have left") {
    world.status(0).departed = {0, 1, 1};
    CHECK_FALSE(all_reduce(world, 0, length));
    CHECK(world.status(0).fault.cause == Cause::kDeparted);
  }
  SECTION("when ranks disagree, even on the algorithm") {
    on_threads(3,
               [&](int rank) { expect(!all_reduce(world, rank, rank == 2 ? 4998 : length), "a failure"); });
    const Error error = explain(world.status(0).fault, roster());
    CHECK(error.ranks() == std::vector{10, 12});
    CHECK_THAT(error.what(),
               Catch::Contains("4998 elements") && Catch::Contains(text(" ", length, " elements")));
  }
  SECTION("when another launch is running") {
    world.progress(0).owner = 999;
    CHECK_FALSE(all_reduce(world, 0, length));
    CHECK(world.status(0).fault.cause == Cause::kOverlap);
  }
}

}  // namespace
}  // namespace crossdock::test
