#include "group.h"
#include "transport/survey.h"
#include "transport/tcp.h"

namespace crossdock::test {
namespace {

using namespace std::chrono_literals;

// Ranks that know each other, each with a beacon of its own.
struct Acquaintances {
  explicit Acquaintances(int count) : group{std::string(count, 'a')} {
    for (int rank = 0; rank < count; ++rank) {
      Meeting& meeting = meetings.emplace_back(group.meeting(rank));
      meeting.lookout =
          std::make_shared<Lookout>(Lookout::Place{group.store, "key"}, meeting.roster, meeting.alarm,
                                    Settings{}, nullptr, std::make_shared<Beacon>());
      meeting.lookout->publish(store, Address::resolve("127.0.0.1").value_or(Address()));
    }
    for (const Meeting& meeting : meetings) {
      for (int rank = 0; rank < count; ++rank) {
        meeting.lookout->locate(store, rank, /*widely=*/false);
      }
    }
  }

  [[nodiscard]] Locator from_afar(int rank) const {
    Locator locator = meetings[rank].lookout->locator();
    locator.machine = 0;
    return locator;
  }

  void wait(int rank, int peer) const { meetings[rank].lookout->journal().note({"a recv", peer, 1}); }

  Group group;
  BoundedStore store{group.store, "g", [] { return false; }};
  std::vector<Meeting> meetings;
};

TEST_CASE("blame follows waits to their end, and stays put in a circle") {
  const Acquaintances ranks(4);
  const int last = GENERATE(3, 0);
  ranks.wait(0, 1);
  ranks.wait(1, 2);
  ranks.wait(2, last);
  const Error error = ranks.meetings[0].fail(Error("late", {1}, Doubt::kLate));
  CHECK(error.ranks() == std::vector{last == 3 ? 3 : 1});
  CHECK_THAT(error.what(), Catch::Contains("waiting for rank 2 in group g, a recv"));
}

TEST_CASE("a beacon answers over TCP among strangers, and only to its secret") {
  const Acquaintances ranks(1);
  Locator locator = ranks.from_afar(0);
  std::vector<Descriptor> strangers;
  for (int i = 0; i < 100; ++i) {
    const Descriptor& stranger = strangers.emplace_back(open_stream(locator.address));
    std::ignore = connect(stranger.get(), locator.address.get(), locator.address.size());
    send(stranger.get(), "abc", i % 4, MSG_NOSIGNAL);
  }
  const Inquiry inquiry{.patience = 10s, .wants_directory = true};
  const Answer answer = ask({locator}, inquiry)[0];
  CHECK(answer.standing == Answer::Standing::kMember);
  CHECK(answer.directory.size() == 1);
  locator.knock[1] ^= 1;
  CHECK(ask({locator}, inquiry)[0].standing == Answer::Standing::kSilent);
  locator = ranks.from_afar(0);
  ranks.meetings[0].lookout->retire();
  CHECK(ask({locator}, inquiry)[0].standing == Answer::Standing::kGone);
}

TEST_CASE("the answer about the most ranks arrives whole") {
  const Acquaintances ranks(1);
  Locator other = ranks.from_afar(0);
  for (other.rank = 1; other.rank < kMaxRanks; ++other.rank) {
    ranks.meetings[0].lookout->learn(other);
  }
  const Locator locator = GENERATE(false, true) ? ranks.from_afar(0) : ranks.meetings[0].lookout->locator();
  CHECK(ask({locator}, {.patience = 10s, .wants_directory = true})[0].directory.size() == kMaxRanks);
}

TEST_CASE("an answer that is cut short counts as silence") {
  const Secret name{1, 2};
  const std::string whole = Answer{Answer::Standing::kMember, Error("failed", {3}), {}, "busy"}.print(name);
  CHECK(Answer::parse(whole, name).doing == "busy");
  for (size_t length = 0; length + sizeof name < whole.size(); ++length) {
    REQUIRE(Answer::parse(whole.substr(0, length), name).standing == Answer::Standing::kSilent);
  }
}

TEST_CASE("a journal keeps the last operations") {
  Journal journal;
  for (uint64_t number = 0; number < 3 * Journal::kLength; ++number) {
    journal.record({.number = number});
  }
  CHECK(journal.recent(1000).size() == Journal::kLength);
  CHECK(journal.recent(2)[0].describe() == text("CPU operation ", (3 * Journal::kLength) - 2, ", barrier"));
}

TEST_CASE("ranks of different versions see both") {
  const Group group{"aa"};
  group.store->set("key/0/1", join({"9.9.9", "whatever that version sends"}));
  group.store->increment("key/0/count");
  expect_error([&] { Mesh(group.meeting(0)); }, {0, 1}, " and 9.9.9");
}

}  // namespace
}  // namespace crossdock::test
