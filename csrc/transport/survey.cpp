#include "transport/survey.h"

#include <algorithm>
#include <fstream>
#include <set>

namespace crossdock {
namespace {

std::string activity(const Answer& answer) {
  switch (answer.standing) {
    case Answer::Standing::kUnknown:
      return "could not be asked";
    case Answer::Standing::kSilent:
      return "no answer, so stopped or cut off";
    case Answer::Standing::kGone:
      return "exited, or destroyed all groups";
    default:
      return text(answer.doing, answer.standing == Answer::Standing::kLeft ? "; has left this group" : "",
                  answer.failure || answer.setback ? "; has had a failure" : "", answer.recent);
  }
}

std::vector<Locator> beacons_here() {
  std::map<Secret, Locator> found;
  std::ifstream table("/proc/net/unix");
  const std::string prefix = text(" @", Locator::kSocketPrefix);
  const uint64_t machine = this_machine();
  for (std::string line; std::getline(table, line);) {
    Locator locator{.machine = machine};
    if (const size_t at = line.find(prefix); at != std::string::npos) {
      std::istringstream(line.substr(at + prefix.size())) >> std::hex >> locator.name[0] >> locator.name[1];
      found[locator.name] = locator;
    }
  }
  std::vector<Locator> locators(found.size());
  std::ranges::transform(found, locators.begin(), [](const auto& entry) { return entry.second; });
  return locators;
}

}  // namespace

Survey::Survey(const std::vector<Locator>& locators, const Inquiry& inquiry) {
  // A chain that runs through silent ranks ends there, so few rounds take the whole patience.
  const auto deadline = Clock::now() + (2 * inquiry.patience);
  for (std::vector<Locator> next = locators; !next.empty() && Clock::now() < deadline;) {
    const bool is_first = findings_.empty();
    const std::vector<Answer> answers = ask(next, inquiry);
    for (size_t i = 0; i < next.size(); ++i) {
      findings_[next[i].rank] = {next[i], answers[i]};
      if (is_first && !failure_) {
        failure_ = answers[i].failure;
      }
    }
    next.clear();
    for (const Answer& answer : answers) {
      if (answer.awaited && findings_.emplace(answer.awaited->rank, Finding{*answer.awaited}).second) {
        next.push_back(*answer.awaited);
      }
    }
  }
}

std::vector<int> Survey::end_of_chain(int rank) const {
  for (size_t steps = 0; steps <= findings_.size(); ++steps) {
    const auto found = findings_.find(rank);
    if (found == findings_.end()) {
      return {rank};
    }
    const Answer& answer = found->second.answer;
    if (!answer.awaited) {
      return answer.setback && !answer.setback->ranks().empty() ? answer.setback->ranks() : std::vector{rank};
    }
    rank = answer.awaited->rank;
  }
  return {};
}

std::vector<int> Survey::culprits(const Error& error) const {
  std::vector<int> silent;
  for (const auto& [rank, finding] : findings_) {
    if (finding.answer.standing == Answer::Standing::kSilent) {
      silent.push_back(rank);
    }
  }
  // Within one operation, ranks wait for several others at once and in circles.
  if (error.doubt() == Doubt::kStalled && !silent.empty()) {
    return silent;
  }
  std::set<int> culprits;
  for (const int rank : error.ranks()) {
    std::vector<int> ends = end_of_chain(rank);
    if (ends.empty()) {
      ends = silent.empty() ? std::vector{rank} : silent;
    }
    culprits.insert(ends.begin(), ends.end());
  }
  return {culprits.begin(), culprits.end()};
}

std::string Survey::describe(const std::vector<int>& ranks) const {
  std::set<std::string> hosts;
  std::string list;
  for (size_t i = 0; i < ranks.size(); ++i) {
    const auto found = findings_.find(ranks[i]);
    hosts.insert(found != findings_.end() ? found->second.locator.host_name() : "");
    if (i == 0 || ranks[i - 1] + 1 != ranks[i]) {
      list += text(i == 0 ? "" : ", ", ranks[i]);
    } else if (i + 1 == ranks.size() || ranks[i] + 1 != ranks[i + 1]) {
      list += text("-", ranks[i]);
    }
  }
  const bool one_host = hosts.size() == 1 && !hosts.begin()->empty();
  return text(ranks.size() == 1 ? "rank " : "ranks ", list,
              one_host ? text(" (host ", *hosts.begin(), ")") : "");
}

std::string Survey::view(const std::vector<int>& first, size_t most_lines) const {
  std::map<std::string, std::vector<int>> by_activity;
  for (const auto& [rank, finding] : findings_) {
    by_activity[activity(finding.answer)].push_back(rank);
  }
  std::map<std::vector<int>, std::string> by_ranks;
  for (const auto& [doing, ranks] : by_activity) {
    by_ranks[ranks] = doing;
  }
  std::string lines;
  size_t count = 0;
  size_t left_out = 0;
  for (const auto& [ranks, doing] : by_ranks) {
    if (count++ < most_lines || std::ranges::find_first_of(ranks, first) != ranks.end()) {
      lines += text("\n  ", describe(ranks), ": ", doing);
    } else {
      left_out += ranks.size();
    }
  }
  return left_out == 0 ? lines : text(lines, "\n  and ", left_out, " more");
}

std::vector<std::string> view_jobs_here(uint32_t recent) {
  constexpr Clock::duration kPatience = std::chrono::seconds(1);
  const std::vector<Locator> beacons = beacons_here();
  const std::vector<Answer> answers = ask(beacons, {.patience = kPatience, .wants_directory = true});
  std::set<Secret> covered;
  std::vector<std::string> views;
  for (size_t i = 0; i < beacons.size(); ++i) {
    if (!answers[i].directory.empty() && !covered.contains(beacons[i].name)) {
      for (const Locator& locator : answers[i].directory) {
        covered.insert(locator.name);
      }
      views.push_back(Survey(answers[i].directory, {kPatience, recent}).view().substr(1));
    }
  }
  return views;
}

}  // namespace crossdock
