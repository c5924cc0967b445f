#pragma once

#include "transport/lookout.h"

namespace crossdock {

// Where, with whom and for how long the ranks meet to make one window.
struct Meeting {
  std::shared_ptr<Store> store;
  std::string key;  // the same on all ranks, and never used before
  Roster roster;
  std::chrono::nanoseconds timeout;
  std::string host_id;  // ranks with different ids are on different hosts
  std::shared_ptr<Alarm> alarm = std::make_shared<Alarm>();
  std::shared_ptr<Lookout> lookout;  // the whole group's
  std::string occasion = "the group's first operation";
  std::function<bool()> abandoned = [] { return false; };  // brings the deadline forward to now
  bool apart = false;                                      // every rank counts as a host of its own
  bool is_pair = false;  // in the background, so whether its failure is the group's is for its owner to say

  // Fails the group, and returns its first failure.
  Error fail(const Error& error) const {  // NOLINT(modernize-use-nodiscard)
    return alarm->raise(alarm->is_raised() ? error : lookout->diagnose(error));
  }

  // The error for those of `ranks`, of the roster, that have exited or left, if any have.
  [[nodiscard]] std::optional<Error> find_deserters(const BoundedStore& bounded,
                                                    std::vector<int> ranks) const {
    for (int& rank : ranks) {
      rank = roster.global_ranks[rank];
    }
    const std::vector<int> gone = lookout->find_deserters(bounded, ranks, /*widely=*/!is_pair);
    return gone.empty() ? std::nullopt : std::optional(departure(roster.members(gone)));
  }

  [[nodiscard]] Error departure(const std::vector<int>& ranks) const {
    return roster.error(text(lookout->with_hosts(roster).describe(ranks), " exited or left the group while ",
                             occasion, " needed it"),
                        ranks, Doubt::kDeparted);
  }
};

// How often a rank that waits for a meeting asks after the others.
inline constexpr Clock::duration kVigilPeriod = std::chrono::milliseconds(250);

}  // namespace crossdock
