#define CATCH_CONFIG_MAIN
#include <catch2/catch.hpp>

// A credit proves that a send has read its slot, but may come through a gateway's own mapping of the board,
// which ThreadSanitizer takes for other memory. On the shuffled wire, with one mapping, it checks that order.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "race:sendmsg$";
}
