#include "transport/pairing.h"

namespace crossdock {

bool Pairing::greet(int peer, const std::function<bool()>& give_up) const {
  using namespace std::chrono_literals;
  // A store that is stuck must be named before the message's deadline blames the peer.
  auto last_answer = Clock::now();
  const BoundedStore store(group_.store, group_.roster.group,
                           [&] { return give_up() || Clock::now() - last_answer > group_.timeout * 3 / 4; });
  const int me = group_.roster.rank;
  store.set(text(group_.key, "/", me, " at ", peer), "+");
  const std::string knocks = text(group_.key, "/knocks at ", peer);
  store.set(text(knocks, "/", store.increment(knocks)), text(me));
  const std::string answer = text(group_.key, "/", peer, " at ", me);
  const auto started = Clock::now();
  std::optional<Error> desertion;
  for (auto next_vigil = started + kVigilPeriod; !store.has(answer);) {
    last_answer = Clock::now();
    if (desertion) {
      throw Error(*desertion);
    }
    if (give_up()) {
      return false;
    }
    if (Clock::now() >= next_vigil) {
      desertion = group_.find_deserters(store, {peer});
      next_vigil = Clock::now() + kVigilPeriod;
    }
    std::this_thread::sleep_for(lesser((Clock::now() - started) / 16, 50ms));
  }
  return true;
}

Meeting Pairing::meeting_with(int peer, const char* purpose) const {
  const Roster& roster = group_.roster;
  const int low = lesser(roster.rank, peer);
  const int high = greater(roster.rank, peer);
  Meeting pair = group_;
  pair.key += text("/", low, " and ", high, "/", purpose);
  pair.roster = {
      roster.group, roster.rank == low ? 0 : 1, {roster.global_ranks[low], roster.global_ranks[high]}, {}};
  return pair;
}

Error Pairing::failure(int peer, const std::exception& thrown) const {
  const Roster roster = group_.lookout->with_hosts(group_.roster);
  const auto* known = dynamic_cast<const Error*>(&thrown);
  return known != nullptr && !known->ranks().empty()
             ? *known
             : roster.error(text(roster.describe({roster.rank}), " could not make a link to ",
                                 roster.describe({peer}), ": ", thrown.what()),
                            {roster.rank});
}

std::vector<int> Pairing::new_callers(const BoundedStore& store) {
  std::vector<int> callers;
  while (const auto knock =
             store.find(text(group_.key, "/knocks at ", group_.roster.rank, "/", callers_ + 1))) {
    callers.push_back(std::stoi(*knock));
    ++callers_;
  }
  return callers;
}

}  // namespace crossdock
