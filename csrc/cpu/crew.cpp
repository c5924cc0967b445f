#include "cpu/crew.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>

#include "core/deadline.h"

namespace crossdock::cpu {

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

Crew::Crew(int threads) : members_(std::clamp(usable_cores() / threads, 1, kMostMembers)) {}

Crew::~Crew() {
  untaken_ = kDismissed;
  untaken_.notify_all();
}

void Crew::share(const std::function<void(int)>& part) {
  while (std::ssize(helpers_) + 1 < members_) {
    helpers_.emplace_back(&Crew::help, this);
  }
  part_ = &part;
  unfinished_ = members_;
  untaken_ = members_;
  untaken_.notify_all();
  while (take_part()) {
  }
  for (Backoff backoff; unfinished_ > 0;) {
    backoff.pause();
  }
}

bool Crew::take_part() {
  int untaken = untaken_;
  while (untaken > 0 && !untaken_.compare_exchange_weak(untaken, untaken - 1)) {
  }
  if (untaken > 0) {
    (*part_)(untaken - 1);
    --unfinished_;
  }
  return untaken > 0;
}

void Crew::help() {
  // A message's chunks follow each other far sooner than a thread wakes.
  constexpr std::chrono::microseconds kLinger{100};
  pthread_setname_np(pthread_self(), "crossdock-crew");
  for (auto last = Clock::now(); untaken_ != kDismissed;) {
    if (take_part()) {
      last = Clock::now();
    } else if (Clock::now() - last > kLinger) {
      untaken_.wait(0);
      last = Clock::now();
    }
  }
}

}  // namespace crossdock::cpu
