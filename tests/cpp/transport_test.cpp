#include <latch>
#include <numeric>

#include "cpu/worker.h"
#include "group.h"

namespace crossdock::test {
namespace {

using namespace std::chrono_literals;

TEST_CASE("stray connections neither stop nor delay a meeting") {
  const Group group;
  std::vector<Descriptor> strays;
  on_threads(3, [&](int rank) {
    if (rank == 1) {
      for (Backoff backoff; !group.store->has({"key/0/0"});) {
        backoff.pause();
      }
      const std::string card = group.store->get({"key/0/0"})[0];
      const size_t begin = card.find("crossdock-");
      const std::string address = card.substr(begin, std::stoul(card.substr(begin - 3)));
      connect_to(address);
      strays.push_back(connect_to(address));
      send_message(strays.emplace_back(connect_to(address)), "abc");
    }
    Mesh mesh(group.meeting(rank));
    expect(mesh.gather(rank * 7) == std::vector{0, 7, 14}, "the gathered values");
  });
}

TEST_CASE("a meeting names the rank that is absent") {
  const Group group{GENERATE("aaa", "aba")};
  on_threads(2,
             [&](int rank) { expect_error([&] { Mesh(group.meeting(rank, 500ms)); }, {2}, "did not join"); });
}

TEST_CASE("a step that fails on one rank fails on all") {
  const Group group{GENERATE("aaa", "aba")};
  on_threads(3, [&](int rank) {
    Mesh mesh(group.meeting(rank));
    auto allocate = [&] { expect(rank != 1, describe_shortage(4096, "no memory").c_str()); };
    expect_error([&] { mesh.require(allocate); }, {1}, "4096 bytes cannot be allocated");
    expect_error([&] { agree_on_window_bytes(mesh, rank == 2 ? 1 : 0, 2); }, {0, 2}, "CROSSDOCK_WINDOW_SIZE");
  });
}

TEST_CASE("the first failure reaches every rank and stays") {
  const Group group{GENERATE("aaa", "aab", "abb")};
  const bool leaves = GENERATE(false, true);
  on_threads(3, [&](int rank) {
    cpu::Engine engine(group.meeting(rank), {.window_bytes = 2 * kMiB});
    if (rank != 2) {
      for (int call = 0; call < 2; ++call) {
        expect_error([&] { barrier(engine); }, {2}, leaves ? "exited or left" : "the first cause");
      }
    } else if (!leaves) {
      engine.monitor().fail(Error("the first cause", {2}));
    }
  });
}

TEST_CASE("a crew does every part once, before it returns") {
  cpu::Crew crew(1);
  std::vector<int> done(crew.members());
  for (int round = 1; round <= 2000; ++round) {
    crew.share([&](int member) { ++done[member]; });
    REQUIRE(std::ranges::count(done, round) == crew.members());
    std::this_thread::sleep_for(std::chrono::microseconds(round % 100 == 0 ? 500 : 0));
  }
}

TEST_CASE("a worker keeps calls in order, also those made by its callbacks") {
  std::vector<int> order;
  cpu::Worker worker;
  std::latch all_posted(1);
  worker.post(
      [&] {
        all_posted.wait();
        order.push_back(0);
      },
      [&] { worker.run_here([&] { order.push_back(2); }); });
  worker.post([&] { order.push_back(1); }, [] {});
  all_posted.count_down();
  worker.stop();
  worker.post([&] { order.push_back(3); }, [] {});
  worker.run_here([&] { order.push_back(4); });
  CHECK(order == std::vector{0, 1, 2, 3, 4});
}

TEST_CASE("calls and their callbacks stay in order whoever runs them, and a callback's own call ends") {
  std::vector<int> calls;
  std::vector<int> callbacks;
  std::vector<int> expected(3000);
  std::ranges::iota(expected, 0);
  cpu::Worker worker;
  bool all_ended = true;
  for (const int i : expected) {
    const uint64_t number = worker.post([&, i] { calls.push_back(i); }, [&, i] { callbacks.push_back(i); });
    if (i % 3 != 0) {
      worker.help(number - (i % 2));
    }
  }
  worker.help(worker.post([] {},
                          [&] {
                            bool ended = false;
                            worker.post([] {}, [&] { ended = true; });
                            all_ended = ended;
                          }));
  worker.stop();
  CHECK(calls == expected);
  CHECK(callbacks == expected);
  CHECK(all_ended);
}

TEST_CASE("one callback does not run inside another that calls the group") {
  cpu::Worker worker;
  std::latch all_posted(1);
  int depth = 0;
  std::vector<int> depths;
  worker.post([&] { all_posted.wait(); }, [] {});
  for (int i = 0; i < 100; ++i) {
    worker.post([] {},
                [&] {
                  depths.push_back(++depth);
                  worker.post([] {}, [] {});
                  worker.run_here([] {});
                  --depth;
                });
  }
  all_posted.count_down();
  worker.stop();
  CHECK(depths == std::vector(100, 1));
}

TEST_CASE("callbacks that wait for later ones are relieved, once they have been failed") {
  cpu::Worker worker;
  std::array<std::atomic<bool>, 4> ended{};
  std::atomic<int> failures = 0;
  std::atomic<int> ended_unfailed = 0;
  for (size_t i = 0; i < ended.size(); ++i) {
    auto await_next = [&, i] {
      ended[i] = true;
      ended[i].notify_all();
      ended[lesser(i + 1, ended.size() - 1)].wait(false);
    };
    worker.post([] {},
                [&, await_next] {
                  ended_unfailed += failures == 0 ? 1 : 0;
                  worker.mind(await_next, std::chrono::milliseconds(5), [&] { ++failures; });
                });
  }
  ended.back().wait(false);
  worker.stop();
  CHECK(ended_unfailed == 1);
}

}  // namespace
}  // namespace crossdock::test
