#include "core/roster.h"

namespace crossdock {

std::string Roster::describe(const std::vector<int>& ranks) const {
  std::string list;
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (i > 0) {
      list += i + 1 == ranks.size() ? " and " : ", ";
    }
    list += text("rank ", global_ranks[ranks[i]]);
    if (!hosts.empty()) {
      list += text(" (host ", hosts[ranks[i]], ")");
    }
  }
  return list;
}

Error Roster::error(const std::string& message, const std::vector<int>& at_fault) const {
  std::vector<int> ranks;
  ranks.reserve(at_fault.size());
  for (const int member : at_fault) {
    ranks.push_back(global_ranks[member]);
  }
  return Error(text("crossdock group ", group, ": ", message), ranks);
}

}  // namespace crossdock
