#include <catch2/catch.hpp>
#include <cmath>
#include <random>

#include "algorithms/elements.h"
#include "core/divisor.h"

namespace crossdock::test {
namespace {

TEST_CASE("a Divisor divides exactly") {
  std::mt19937 random(1);
  for (int round = 0; round < 3000; ++round) {
    const uint32_t by = round < 600 ? round + 1 : greater<uint32_t>(random() >> (1 + (round % 31)), 1);
    const uint32_t any = random() >> 1;
    for (const uint32_t number : {0U, by - 1, by, any, round_down(any, by), uint32_t{INT32_MAX}}) {
      REQUIRE(std::pair(number / Divisor(by), number % Divisor(by)) == std::pair(number / by, number % by));
    }
  }
}

TEMPLATE_TEST_CASE("short floats convert exactly and round to nearest even", "", Float16, BFloat16) {
  using E = Element<TestType>;
  const uint16_t infinity = E::narrow(INFINITY).bits;
  CHECK(E::widen(E::narrow(1.5F)) == 1.5F);
  CHECK(std::isinf(E::widen({infinity})));
  CHECK(std::isnan(E::widen(E::narrow(NAN))));
  CHECK(E::narrow(std::numeric_limits<float>::max()).bits == infinity);
  int wrong = 0;
  for (uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const float low = E::widen({bits});
    const float high = E::widen({static_cast<uint16_t>(bits + 1)});
    const float middle = low + ((high - low) / 2);
    const bool right = low < high && E::narrow(-low).bits == (bits | 0x8000) &&
                       E::narrow(middle).bits == bits + (bits % 2) &&
                       E::narrow(std::nextafter(middle, low)).bits == bits &&
                       E::narrow(std::nextafter(middle, high)).bits == bits + 1;
    wrong += right ? 0 : 1;
  }
  CHECK(wrong == 0);
}

}  // namespace
}  // namespace crossdock::test
