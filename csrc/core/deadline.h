// How a host thread waits: for how long, and how it shares its core meanwhile.
#pragma once

#include <chrono>
#include <thread>

#include "core/portable.h"

namespace crossdock {

using Clock = std::chrono::steady_clock;

inline uint64_t host_nanoseconds() {
  return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

// Spins, then yields, then sleeps for a small fraction of the time already waited.
class Backoff {
 public:
  // With more ranks than cores, spinning would only keep the awaited rank off its core.
  explicit Backoff(bool crowded = false) : spins_left_(crowded ? 0 : kSpins) {}

  // Returns true now and then in a long wait: checking for failures takes a look at every rank.
  bool pause() {
    if (spins_left_ > 0) {
      --spins_left_;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
      return false;
    }
    const auto now = Clock::now();
    if (first_yield_ == Clock::time_point{}) {
      first_yield_ = now;
    }
    const Clock::duration waited = now - first_yield_;
    if (waited < kYieldFor) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(lesser(waited / 32, kLongestSleep));
    }
    if (waited < next_check_) {
      return false;
    }
    next_check_ = waited + lesser((waited / 2) + kFirstCheck, kRarestCheck);
    return true;
  }

 private:
  static constexpr int kSpins = 1000;
  static constexpr std::chrono::milliseconds kYieldFor{2};
  static constexpr std::chrono::milliseconds kLongestSleep{1};
  static constexpr Clock::duration kFirstCheck = std::chrono::milliseconds(1);
  static constexpr Clock::duration kRarestCheck = std::chrono::milliseconds(50);

  int spins_left_;
  Clock::time_point first_yield_;
  Clock::duration next_check_ = kFirstCheck;
};

}  // namespace crossdock
