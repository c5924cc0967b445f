#include "collectives.h"

namespace crossdock::test {
namespace {

TEST_CASE("collectives follow one another with no barrier between them") {
  const Setup setup = GENERATE(from_range(setups()));
  CAPTURE(setup);
  World world(setup);
  on_threads(setup.ranks,
             [&](int me) { check_collectives(world.member(me), {0, 1, 31, 64, 65, 90, 1501, 9001}); });
}

TEST_CASE("each ticket names one task, after the tasks that it needs") {
  const uint32_t chunks = GENERATE(0, 1, 2, 7);
  const uint32_t lag = GENERATE(0, 1, 3, 9);
  const uint32_t last_lag = GENERATE(0, 1, 3, 9);
  const auto widths = GENERATE(Pipeline<3>::Widths{3, 1, 3}, Pipeline<3>::Widths{0, 2, 1});
  const Pipeline<3> pipeline(chunks, lag, last_lag, widths);
  REQUIRE(pipeline.tasks() == chunks * (widths[0] + widths[1] + widths[2]));
  std::array<uint32_t, 3> done{};
  for (uint32_t ticket = 0; ticket < pipeline.tasks(); ++ticket) {
    const Task task = pipeline[ticket];
    REQUIRE((task.chunk * widths[task.stage]) + task.index == done[task.stage]++);
    if (task.stage > 0) {
      REQUIRE(done[task.stage - 1] >= (task.chunk + 1) * widths[task.stage - 1]);
    }
    if (const uint32_t lead = task.stage == 0 ? lag : last_lag; task.stage < 2 && task.chunk > lead) {
      REQUIRE(done[task.stage + 1] >= (task.chunk - lead) * widths[task.stage + 1]);
    }
  }
}

}  // namespace
}  // namespace crossdock::test
