#include "transport/monitor.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cstdlib>

#include "core/interrupt.h"
#include "core/stall.h"
#include "transport/network.h"

namespace crossdock {
namespace {

using namespace std::chrono_literals;

constexpr int kTickMs = 20;
// Last words start with this, and go on with the failure elsewhere that made the rank leave, if one did.
constexpr std::string_view kGoodbye = "goodbye";
// RDMA writes may land just after their writer's socket has closed.
constexpr Clock::duration kLandingTime = 100ms;
// For the others to finish, if a rank has done its part and then ended without cleaning up.
constexpr Clock::duration kGrace = 1s;

}  // namespace

void end_process(const Error& cause, const Meeting& meeting) {
  say(cause.what(), "\ncrossdock: ending rank ", meeting.roster.global_ranks[meeting.roster.rank],
      " so that no GPU work uses partial results (CROSSDOCK_ON_ERROR=raise raises instead)");
  meeting.lookout->fail_everywhere(cause);
  std::_Exit(EXIT_FAILURE);
}

Monitor::Monitor(Mesh mesh, std::unique_ptr<Port> port, Status& status, bool watch_kernels)
    : mesh_(std::move(mesh)),
      port_(std::move(port)),
      status_(status),
      stop_(checked(eventfd(0, EFD_CLOEXEC), "cannot make an eventfd (see ulimit -n)")),
      page_(mesh_.meeting().lookout->journal().watch(status, roster(), watch_kernels)),
      said_goodbye_(roster().size()),
      thread_(&Monitor::watch, this, watch_kernels) {
  mesh_.alarm().add(*this);
}

Monitor::~Monitor() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
  mesh_.alarm().remove(*this);
  const std::string goodbye = text(kGoodbye, print_error(mesh_.meeting().lookout->setback()));
  if (port_) {
    port_->say_goodbye(goodbye);
  }
  tell_neighbours(goodbye);
}

void Monitor::tell_neighbours(std::string_view words) {
  for (int seat = 0; seat < mesh_.seats(); ++seat) {
    try {
      if (seat != mesh_.seat()) {
        send_message(mesh_.socket(seat), words);
      }
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): it will see the socket close
    }
  }
}

Error Monitor::failure() {
  if (load_flag(status_.faulted) != 0) {
    Fault fault = status_.fault;
    // What a ward has sent may be stuck at a gateway that has stopped.
    const Atlas& atlas = *mesh_.atlas();
    for (int rank = 0; rank < roster().size(); ++rank) {
      const int gateway = atlas.gateway(rank, atlas.host_of(roster().rank));
      fault.absent[rank] = fault.absent[rank] && (gateway == rank || !fault.absent[gateway]);
    }
    fail(fault.cause == Cause::kRefused ? status_.refusal.refusal(roster()) : explain(fault, roster()));
  }
  return mesh_.alarm().raise(Error("crossdock: an operation failed"));
}

void Monitor::tell_peers(const Error& error) {
  tell_neighbours(print_error(error));
  if (port_) {
    port_->report_failure(print_error(error));
  }
}

void Monitor::hear(int peer, const std::string& last_words) {
  if (last_words.starts_with(kGoodbye)) {
    said_goodbye_[peer] = true;
    if (const auto setback = parse_error(last_words.substr(kGoodbye.size()))) {
      mesh_.meeting().lookout->note_farewell(roster().global_ranks[peer], *setback);
    }
  } else if (const auto failure = parse_error(last_words)) {
    // Passed on, so that a rank which then sees this one leave already knows the first cause.
    mesh_.alarm().raise(*failure);
  }
}

// Not yet a failure: only a wait that still needs this peer makes it one.
void Monitor::note_absence(int peer) {
  const Atlas& atlas = *mesh_.atlas();
  const int home = atlas.host_of(roster().rank);
  if (atlas.host_of(peer) == home) {
    store_flag(status_.departed[peer], 1);
  } else if (atlas.gateway(peer, home) == roster().rank) {
    // Only a gateway knows that nothing more is on its way from there.
    verdicts_.push_back({Clock::now() + kLandingTime, &status_.departed[peer], 1});
  }
  if (!said_goodbye_[peer]) {
    verdicts_.push_back({Clock::now() + kGrace, &status_.lost, static_cast<uint32_t>(peer) + 1});
  }
}

bool Monitor::listen_to(int seat) {
  const auto message = receive_message(mesh_.socket(seat));
  if (message && message->bytes.empty()) {
    note_absence(mesh_.rank_in(seat));
    return false;
  }
  if (message) {
    hear(mesh_.rank_in(seat), message->bytes);
  }
  return true;
}

void Monitor::read_news() {
  for (const Port::News& news : port_->take_news()) {
    if (news.kind == Port::News::Kind::kLastWords) {
      hear(news.peer, news.words);
    } else if (news.kind == Port::News::Kind::kLost) {
      note_absence(news.peer);
    } else {
      fail(link_error(roster(), news.peer, news.words));
    }
  }
}

void Monitor::watch(bool watch_kernels) {
  std::vector<pollfd> sources;
  sources.reserve(mesh_.seats() + 1);
  for (int seat = 0; seat < mesh_.seats(); ++seat) {
    sources.push_back({(seat == mesh_.seat() ? stop_ : mesh_.socket(seat)).get(), POLLIN, 0});
  }
  sources.push_back({port_ ? port_->news_descriptor() : -1, POLLIN, 0});
  while (sources[mesh_.seat()].revents == 0) {
    poll(sources.data(), sources.size(), watch_kernels || !verdicts_.empty() ? kTickMs : -1);
    for (int seat = 0; seat < mesh_.seats(); ++seat) {
      if (seat != mesh_.seat() && sources[seat].revents != 0 && !listen_to(seat)) {
        sources[seat].fd = -1;
      }
    }
    if (sources.back().revents != 0) {
      read_news();
    }
    std::erase_if(verdicts_, [now = Clock::now()](const Verdict& verdict) {
      if (verdict.due <= now && load_word(*verdict.word) == 0) {
        store_flag(*verdict.word, verdict.value);
      }
      return verdict.due <= now;
    });
    publish_interrupt(status_);
    if (watch_kernels) {
      date_stall(status_.stall);
    }
    if (load_flag(status_.holding) != 0) {
      end_process(failure(), mesh_.meeting());
    }
    if (load_flag(status_.faulted) != 0 && load_flag(status_.abort) == 0) {
      failure();
    }
  }
}

}  // namespace crossdock
