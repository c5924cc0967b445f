#include "core/status.h"

namespace crossdock {
namespace {

Error explain_mismatch(const Fault& fault, const Roster& roster, const std::string& where) {
  const std::string me = roster.describe({roster.rank});
  const std::string peer = roster.describe({fault.peer});
  const std::string mine = describe(unpack(fault.expected));
  const std::string theirs = describe(unpack(fault.found));
  const std::string sides = mine != theirs ? text(me, " called ", mine, ", but ", peer, " called ", theirs)
                                           : text("in ", mine, ", ", me, " expects ", fault.expected.back(),
                                                  " bytes from ", peer, ", which sends ", fault.found.back());
  return roster.error(text("ranks disagree on ", where, ": ", sides),
                      {lesser(roster.rank, fault.peer), greater(roster.rank, fault.peer)});
}

Error explain_timeout(const Fault& fault, const Roster& roster, const std::string& what) {
  std::vector<int> late;
  for (int rank = 0; rank < roster.size(); ++rank) {
    if (fault.absent[rank]) {
      late.push_back(rank);
    }
  }
  const char* verb = late.empty() ? " did not finish " : " did not start ";
  if (late.empty()) {
    late.push_back(fault.peer);
  }
  return roster.error(text(roster.describe(late), verb, what, " within the timeout of ",
                           static_cast<double>(fault.timeout_ns) / 1e9, " s"),
                      late);
}

}  // namespace

Error explain(const Fault& fault, const Roster& roster) {
  const std::string where = text("operation ", fault.sequence);
  const std::string what = text(where, ", ", describe(unpack(fault.expected)), ",");
  switch (fault.cause) {
    case Cause::kMismatch:
      return explain_mismatch(fault, roster, where);
    case Cause::kTimeout:
      return explain_timeout(fault, roster, what);
    case Cause::kDeparted:
      return roster.error(
          text(roster.describe({fault.peer}), " exited or left the group while ", what, " needed it"),
          {fault.peer});
    case Cause::kOverlap:
      return roster.error(text(what, " ran on ", roster.describe({roster.rank}),
                               " while another operation of the group was running; order a CUDA "
                               "graph's replay after the group's other work"),
                          {roster.rank});
    default:
      return roster.error(text(what, " was aborted"), {roster.rank});
  }
}

}  // namespace crossdock
