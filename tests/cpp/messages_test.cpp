#include "algorithms/delivery.h"
#include "cpu/courier.h"
#include "group.h"
#include "transport/nccl_choice.h"

namespace crossdock::test {
namespace {

constexpr std::array kLengths{0, 1, 1000, 200'000, 7, 700'001, 64 * 1024};

std::vector<uint8_t> message(int sender, int number) {
  std::vector<uint8_t> bytes(kLengths[number % kLengths.size()]);
  for (size_t i = 0; i < bytes.size(); ++i) {
    bytes[i] = static_cast<uint8_t>((i % 251) + number + (sender * size_t{100}));
  }
  return bytes;
}

// One launch, as a kernel makes it. Returns false if it failed.
bool deliver(Engine& engine, const std::vector<Delivery::Leg>& legs, const std::vector<Delivery::Item>& items,
             int teams) {
  constexpr int kLanes = 2;
  const Delivery job(legs.data(), static_cast<int>(legs.size()), items.data());
  const Context context = make_context(engine.station(), {}, std::chrono::seconds(60), 1, Ending::kReport);
  std::vector<Delivery::Start> starts(legs.size());
  std::vector<Delivery::Hand> hands(teams);
  for (int i = 0; i < job.legs(); ++i) {
    job.enter(context, i, starts[i]);
    for (int team = 0; team < teams; ++team) {
      job.deal(hands[team], i, {static_cast<uint32_t>(team), static_cast<uint32_t>(teams), teams == 2});
    }
  }
  std::atomic<bool> ok = true;
  {
    std::list<TeamState> states;
    std::vector<std::jthread> lanes;
    for (Delivery::Hand& hand : hands) {
      TeamState& state = states.emplace_back(kLanes);
      for (int lane = 0; lane < kLanes; ++lane) {
        lanes.emplace_back([&, lane] {
          Team executor(context, 0, state, lane, 0);
          if (!job.run(executor, hand, starts.data())) {
            ok = false;
          }
        });
      }
    }
  }
  for (int i = 0; i < job.legs(); ++i) {
    job.leave(i, starts[i], !ok);
  }
  return ok;
}

TEST_CASE("a batch exchanges with a peer that takes one message at a time") {
  const Group group{GENERATE("aa", "ab")};
  const uint32_t depth = GENERATE(1, 4);
  const int teams = GENERATE(1, 2, 3);
  std::array<std::byte*, 2> mappings{};
  std::barrier both(2);
  on_threads(2, [&](int me) {
    cpu::Engine engine(group.meeting(me), {.window_bytes = Pairing::kWindowBytes, .max_depth = depth});
    // ThreadSanitizer cannot see that two mappings are one memory, and so misses what the peer orders.
    Station station = engine.station();
    mappings[me] = station.windows;
    both.arrive_and_wait();
    station.windows = mappings[engine.network() == nullptr ? 0 : me];
    std::array<Progress, 2> progress{};
    std::vector<Delivery::Leg> legs;
    std::vector<Delivery::Item> items;
    std::list<std::vector<uint8_t>> buffers;
    for (const bool sends : {me == 0, me != 0}) {
      for (int number = 0; number < std::ssize(kLengths); ++number) {
        if (me == 1 || number == 0) {
          legs.push_back({Way(station, engine.geometry(), sends), &progress[sends ? 1 : 0],
                          static_cast<uint32_t>(items.size()), 0, 0});
        }
        auto& bytes = buffers.emplace_back(message(me, number));
        items.push_back(
            legs.back().append({bytes_of(bytes), bytes.size()}, Envelope::of(bytes.size(), {}, number)));
        if (me == 1) {
          expect(deliver(engine, std::exchange(legs, {}), std::exchange(items, {}), teams), "a message");
        }
      }
    }
    expect(me == 1 || deliver(engine, legs, items, teams), "the batch");
    both.arrive_and_wait();
    auto received = std::next(buffers.begin(), me == 0 ? kLengths.size() : 0);
    for (int number = 0; number < std::ssize(kLengths); ++number) {
      expect(*received++ == message(1 - me, number), "what arrived");
    }
  });
}

TEST_CASE("couriers match by tag, in whatever order letters are posted") {
  const Group group{GENERATE("aaa", "aba")};
  on_threads(3, [&](int me) {
    cpu::Courier courier(group.meeting(me), {.network = NetworkChoice::kTcp});
    std::vector<std::tuple<bool, int, int>> plan(6 * kLengths.size());
    for (int i = 0; i < std::ssize(plan); ++i) {
      plan[i] = {i % 2 == 0, i / 2 % 3, i / 6};
    }
    std::ranges::shuffle(plan, std::minstd_rand(me + 1));
    std::list<std::vector<uint8_t>> buffers;
    std::vector<cpu::LetterPtr> letters;
    std::atomic<int> right = 0;
    for (const auto& [sends, peer, tag] : plan) {
      auto& bytes = buffers.emplace_back(message(sends ? me : 3, tag));
      const auto& letter = letters.emplace_back(std::make_shared<cpu::Letter>());
      letter->sends = sends;
      letter->peer = sends || tag % 2 == 0 ? peer : cpu::Letter::kAnyone;
      letter->envelope = Envelope::of(bytes.size(), {}, tag);
      letter->span = {bytes_of(bytes), bytes.size()};
      letter->on_end = [&, sends, tag](int other, const std::exception_ptr& error) {
        right += !error && bytes == message(sends ? me : other, tag) ? 1 : 0;
      };
      courier.post(letter);
    }
    for (const cpu::LetterPtr& letter : letters) {
      courier.watch(letter, std::chrono::seconds(60));
      courier.await(*letter);
    }
    expect(right == std::ssize(plan), "every letter");
  });
}

TEST_CASE("a letter's end may wait for another that ends in the same step") {
  cpu::Courier courier(Group{"a"}.meeting(0), {});
  const std::array letters{std::make_shared<cpu::Letter>(), std::make_shared<cpu::Letter>()};
  letters[0]->on_end = [](int /*peer*/, const std::exception_ptr& /*error*/) {};
  letters[1]->sends = true;
  letters[1]->peer = 0;
  bool ended = false;
  letters[1]->on_end = [&](int /*peer*/, const std::exception_ptr& /*error*/) {
    ended = courier.await(*letters[0], Clock::now() + std::chrono::seconds(10));
  };
  for (const cpu::LetterPtr& letter : letters) {
    courier.post(letter);
  }
  courier.await(*letters[1]);
  CHECK(ended);
}

TEST_CASE("NCCL is chosen when asked for, or for GPUs of their own on hosts without verbs") {
  struct Case {
    const char* hosts;
    const char* gpus;
    Settings settings;
    bool chosen;
  };
  // A device that does not exist stands for one that is not usable.
  const Case test = GENERATE(values<Case>({{"aab", "xyz", {.nic = "none"}, true},
                                           {"aaa", "xyz", {}, false},
                                           {"aab", "xxz", {}, false},
                                           {"aab", "xyz", {.network = NetworkChoice::kTcp}, false},
                                           {"aab", "xyz", {.collectives = Carrier::kNative}, false},
                                           {"aaa", "xxx", {.collectives = Carrier::kNccl}, true}}));
  const Group group{test.hosts};
  on_threads(3, [&](int me) {
    Mesh mesh(group.meeting(me));
    expect(chooses_nccl(mesh, test.settings, {test.gpus[me]}) == test.chosen, "the choice");
    const Settings odd{.collectives = me == 2 ? Carrier::kNccl : Carrier::kAuto};
    expect_error([&] { chooses_nccl(mesh, odd, {}); }, {0, 2}, "CROSSDOCK_COLLECTIVES");
  });
}

}  // namespace
}  // namespace crossdock::test
