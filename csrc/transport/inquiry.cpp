#include "transport/inquiry.h"

#include <poll.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "core/printing.h"
#include "transport/socket.h"
#include "transport/tcp.h"

namespace crossdock {
namespace {

using Standing = Answer::Standing;

constexpr size_t kCallsAtOnce = 128;
constexpr size_t kLongestAnswer = 1 * kMiB;

// One question on its way.
class Enquirer {
 public:
  Enquirer(const Locator& locator, const Inquiry& inquiry, bool is_near, Answer& answer)
      : name_(locator.name),
        question_{locator.knock, locator.post, inquiry.recent, inquiry.wants_directory ? 1U : 0U},
        answer_(&answer) {
    errno = 0;
    if (is_near) {
      socket_ = connect_to(locator.socket_name());
      conclude(errno);
    } else if (locator.address.family() != AF_UNSPEC) {
      socket_ = open_stream(locator.address);
      if (socket_) {
        conclude(connect(socket_.get(), locator.address.get(), locator.address.size()) != 0 ? errno : 0);
      }
    }
  }

  [[nodiscard]] bool is_over() const { return !socket_; }
  [[nodiscard]] pollfd source() const {
    return {socket_.get(), static_cast<int16_t>(has_asked_ ? POLLIN : POLLOUT), 0};
  }

  void advance() {
    if (!std::exchange(has_asked_, true)) {
      return conclude(send(socket_.get(), &question_, sizeof question_, MSG_NOSIGNAL) < 0 ? errno : 0);
    }
    std::array<char, kAnswerPiece> piece;
    const ssize_t bytes = recv(socket_.get(), piece.data(), piece.size(), 0);
    if (bytes > 0 && heard_.size() < kLongestAnswer) {
      heard_.append(piece.data(), bytes);
    } else if (bytes >= 0 || errno != EAGAIN) {
      *answer_ = Answer::parse(heard_, name_);
      socket_ = {};
    }
  }

 private:
  void conclude(int code) {
    answer_->standing = code == ECONNREFUSED ? Standing::kGone : Standing::kSilent;
    if (code != 0 && code != EINPROGRESS) {
      socket_ = {};
    }
  }

  Secret name_;
  Question question_;
  Answer* answer_;
  Descriptor socket_;
  bool has_asked_ = false;
  std::string heard_;
};

}  // namespace

std::string Locator::socket_name() const { return text(kSocketPrefix, std::hex, name[0], " ", name[1]); }

std::string Locator::host_name() const { return {host.begin(), std::ranges::find(host, '\0')}; }

uint64_t this_machine() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  return std::hash<std::string>{}(boot +
                                  std::filesystem::read_symlink("/proc/self/ns/net", ignored).string());
}

std::string Answer::print(const Secret& name) const {
  std::string locators;
  for (const Locator& locator : directory) {
    locators += print_bytes(locator);
  }
  // The name comes last, so that it also shows the answer to be whole.
  return join({standing == Standing::kMember ? "member" : "", print_error(failure), print_error(setback),
               doing, awaited ? print_bytes(*awaited) : "", recent, locators, print_bytes(name)});
}

Answer Answer::parse(const std::string& printed, const Secret& name) {
  const std::vector<std::string> parts = split(printed, 8);
  if (parts[7] != print_bytes(name)) {
    return {Standing::kSilent};
  }
  Answer answer{parts[0].empty() ? Standing::kLeft : Standing::kMember,
                parse_error(parts[1]),
                parse_error(parts[2]),
                parts[3],
                parts[4].empty() ? std::nullopt : std::optional(parse_bytes<Locator>(parts[4])),
                parts[5]};
  for (size_t at = 0; at < parts[6].size(); at += sizeof(Locator)) {
    answer.directory.push_back(parse_bytes<Locator>(std::string_view(parts[6]).substr(at)));
  }
  return answer;
}

std::vector<Answer> ask(const std::vector<Locator>& locators, const Inquiry& inquiry) {
  constexpr int kTickMs = 10;
  const auto deadline = Clock::now() + inquiry.patience;
  const uint64_t machine = this_machine();
  std::vector<Answer> answers(locators.size());
  std::vector<Enquirer> enquirers;
  for (size_t next = 0; next < locators.size() || !enquirers.empty();) {
    // Those who are asked late would not have a fair time to answer.
    const bool has_time = deadline - Clock::now() > inquiry.patience / 2;
    for (; next < locators.size() && (enquirers.size() < kCallsAtOnce || !has_time); ++next) {
      try {
        if (has_time || next < kCallsAtOnce) {
          enquirers.emplace_back(locators[next], inquiry, locators[next].machine == machine, answers[next]);
        }
      } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): with no socket, it stays unknown
      }
    }
    std::erase_if(enquirers, std::mem_fn(&Enquirer::is_over));
    std::vector<pollfd> sources(enquirers.size());
    std::ranges::transform(enquirers, sources.begin(), &Enquirer::source);
    const int ready = poll(sources.data(), sources.size(), sources.empty() ? 0 : kTickMs);
    if (inquiry.called_off() || (ready == 0 && Clock::now() > deadline)) {
      break;
    }
    for (size_t i = 0; i < sources.size(); ++i) {
      if (sources[i].revents != 0) {
        enquirers[i].advance();
      }
    }
  }
  return answers;
}

}  // namespace crossdock
