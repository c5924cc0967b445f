#pragma once

#include <string>
#include <vector>

#include "core/error.h"

namespace crossdock {

// Who is in a group, in the terms that messages use.
struct Roster {
  std::string group;
  int rank = 0;
  std::vector<int> global_ranks;
  std::vector<std::string> hosts;  // empty where unknown

  [[nodiscard]] int size() const { return static_cast<int>(global_ranks.size()); }

  // For example "rank 1 (host a) and rank 3 (host a)", given ranks of this group.
  [[nodiscard]] std::string describe(const std::vector<int>& ranks) const;

  [[nodiscard]] Error error(const std::string& message, const std::vector<int>& at_fault,
                            Doubt doubt = Doubt::kNone) const;

  // The ranks of this group that have these global ranks.
  [[nodiscard]] std::vector<int> members(std::vector<int> global) const;
};

}  // namespace crossdock
