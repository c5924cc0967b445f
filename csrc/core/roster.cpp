#include "core/roster.h"

#include <algorithm>

namespace crossdock {

std::string Roster::describe(const std::vector<int>& ranks) const {
  std::string list;
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (i > 0) {
      list += i + 1 == ranks.size() ? " and " : ", ";
    }
    list += text("rank ", global_ranks[ranks[i]]);
    if (!hosts.empty() && !hosts[ranks[i]].empty()) {
      list += text(" (host ", hosts[ranks[i]], ")");
    }
  }
  return list;
}

Error Roster::error(const std::string& message, const std::vector<int>& at_fault, Doubt doubt) const {
  std::vector<int> ranks;
  ranks.reserve(at_fault.size());
  for (const int member : at_fault) {
    ranks.push_back(global_ranks[member]);
  }
  return Error(text("crossdock group ", group, ": ", message), ranks, doubt);
}

std::vector<int> Roster::members(std::vector<int> global) const {
  for (int& rank : global) {
    rank = static_cast<int>(std::ranges::find(global_ranks, rank) - global_ranks.begin());
  }
  return global;
}

}  // namespace crossdock
