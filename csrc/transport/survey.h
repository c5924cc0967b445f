// Where each rank of a job is, and what that says about who holds the others up.
#pragma once

#include <map>

#include "transport/inquiry.h"

namespace crossdock {

class Survey {
 public:
  // Asks these, and then whoever they wait for.
  Survey(const std::vector<Locator>& locators, const Inquiry& inquiry);

  // The failure that one of the first has already had.
  [[nodiscard]] const std::optional<Error>& failure() const { return failure_; }
  // Those at the ends of the chains of waits that start at the error's ranks.
  [[nodiscard]] std::vector<int> culprits(const Error& error) const;

  // For example "rank 1 (host a)" or "ranks 0-3, 7".
  [[nodiscard]] std::string describe(const std::vector<int>& ranks) const;
  // A line for each thing that ranks are doing, each after a line break. Those of `first` are never left out.
  [[nodiscard]] std::string view(const std::vector<int>& first = {}, size_t most_lines = SIZE_MAX) const;

 private:
  struct Finding {
    Locator locator;
    Answer answer;
  };

  // Nothing where the chain comes back on itself.
  [[nodiscard]] std::vector<int> end_of_chain(int rank) const;

  std::map<int, Finding> findings_;  // by global rank
  std::optional<Error> failure_;
};

// The view of each job that has a process of this user's on this machine.
std::vector<std::string> view_jobs_here(uint32_t recent);

}  // namespace crossdock
