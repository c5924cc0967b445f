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

// Those who had not started the operation, or else the one that was awaited.
std::vector<int> late_for(const Fault& fault, const Roster& roster) {
  std::vector<int> late;
  for (int rank = 0; rank < roster.size(); ++rank) {
    if (fault.absent[rank]) {
      late.push_back(rank);
    }
  }
  return late.empty() ? std::vector{fault.peer} : late;
}

Error explain_timeout(const Fault& fault, const Roster& roster, const std::string& what) {
  const std::vector<int> late = late_for(fault, roster);
  const char* verb = fault.absent[late[0]] ? " did not start " : " did not finish ";
  return roster.error(text(roster.describe(late), verb, what, " within the timeout of ",
                           static_cast<double>(fault.timeout_ns) / 1e9, " s"),
                      late, fault.absent[late[0]] ? Doubt::kLate : Doubt::kStalled);
}

std::vector<int> awaited_by(const Fault& fault, const Roster& roster) {
  std::vector<int> ranks;
  for (int rank = 0; rank < roster.size(); ++rank) {
    if (fault.peer < 0 ? rank != roster.rank || roster.size() == 1 : rank == fault.peer) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

Error explain_mail_mismatch(const Fault& fault, const Roster& roster) {
  const Mail& mail = fault.mail;
  const bool out_of_turn = mail.expected.tag() != mail.found.tag();
  return roster.error(text("ranks disagree on a message: ", roster.describe({roster.rank}), " called recv",
                           describe(mail.expected), ", but ", roster.describe({fault.peer}), " called send",
                           describe(mail.found), out_of_turn ? "; on CUDA, tags must match in order" : ""),
                      {lesser(roster.rank, fault.peer), greater(roster.rank, fault.peer)});
}

Error explain_mail_timeout(const Fault& fault, const Roster& roster, const std::string& what) {
  const char* hint =
      "; until an unbatched send or recv has ended, it blocks the first use of any PyTorch kernel and may "
      "hold up later ones, so exchange with batch_isend_irecv";
  const std::vector<int> late = awaited_by(fault, roster);
  return roster.error(text(roster.describe(late), " did not answer ", what, " within the timeout of ",
                           static_cast<double>(fault.timeout_ns) / 1e9, " s", fault.mail.on_gpu ? hint : ""),
                      late, Doubt::kLate);
}

}  // namespace

const char* name(Mail::Kind kind) { return kind == Mail::Kind::kSend ? "send" : "recv"; }

Error explain(const Fault& fault, const Roster& roster) {
  const bool is_mail = fault.mail.kind != Mail::Kind::kNone;
  const std::string where = text("operation ", fault.sequence);
  const std::string what = is_mail ? text(name(fault.mail.kind), describe(fault.mail.expected), " of ",
                                          roster.describe({roster.rank}))
                                   : text(where, ", ", describe(unpack(fault.expected)), ",");
  switch (fault.cause) {
    case Cause::kMismatch:
      return is_mail ? explain_mail_mismatch(fault, roster) : explain_mismatch(fault, roster, where);
    case Cause::kTimeout:
      return is_mail ? explain_mail_timeout(fault, roster, what) : explain_timeout(fault, roster, what);
    case Cause::kDeparted:
      return roster.error(text(roster.describe(awaited_by(fault, roster)), " exited or left the group while ",
                               what, " needed it"),
                          awaited_by(fault, roster), Doubt::kDeparted);
    case Cause::kOverlap:
      return roster.error(text(what, " ran on ", roster.describe({roster.rank}),
                               " while another operation of the group was running; order a CUDA "
                               "graph's replay after the group's other work"),
                          {roster.rank});
    case Cause::kInterrupted:
      return roster.error(
          text(roster.describe({roster.rank}), " was interrupted while ", what, " waited for ",
               roster.describe(is_mail ? awaited_by(fault, roster) : late_for(fault, roster))),
          {roster.rank});
    default:
      return roster.error(text(what, " was aborted"), {roster.rank});
  }
}

}  // namespace crossdock
