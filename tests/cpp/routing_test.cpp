#include "layer.h"

namespace crossdock::test {
namespace {

TEST_CASE("routings are made first and replayed later") {
  const Setup setup = GENERATE(from_range(setups()));
  CAPTURE(setup);
  const std::vector<Problem> problems{
      {.experts = 11, .top_k = 7, .hidden = 9, .most_tokens = 90},
      {.experts = 2, .top_k = 1, .hidden = 100, .most_tokens = 20},
      {.experts = 40, .top_k = 64, .hidden = 600, .most_tokens = 9},
      {.experts = 8, .top_k = 2, .hidden = 64, .most_tokens = 30, .one_expert = true},
      {.experts = 11, .top_k = 3, .hidden = 50, .most_tokens = 40, .align = 8},
      {.experts = 4, .top_k = 2, .hidden = 9001, .most_tokens = 9, .align = 1}};
  World world(setup);
  on_threads(setup.ranks, [&](int me) { check_layers(world.member(me), problems); });
}

TEST_CASE("a token may make one row on each of its ranks") {
  const Setup setup = GENERATE(from_range(setups()));
  CAPTURE(setup);
  World world(setup);
  on_threads(setup.ranks, [&](int me) {
    for (const auto& [top_k, hidden, tokens] : {std::array{7, 9, 90}, {64, 600, 9}, {2, 9001, 9}}) {
      Layer(world.member(me), {.experts = 11,
                               .top_k = top_k,
                               .hidden = hidden,
                               .most_tokens = tokens,
                               .align = 1,
                               .by_rank = true})
          .by_rank();
    }
  });
}

}  // namespace
}  // namespace crossdock::test
