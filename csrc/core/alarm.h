#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "core/error.h"

namespace crossdock {

// A group's first failure on this rank. All of its windows and links share one.
class Alarm {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;
    // All listeners do the first before any does the second, which may end the process.
    virtual void tell_peers(const Error& error) = 0;
    virtual void end_waits() = 0;
  };

  void add(Listener& listener);
  void remove(Listener& listener);

  // Returns the first failure, which is the only one that is kept and told.
  Error raise(const Error& error);

  [[nodiscard]] bool is_raised() const { return raised_; }
  // These never wait for the listeners.
  [[nodiscard]] std::optional<Error> error() const { return raised_ ? error_ : std::nullopt; }
  [[nodiscard]] uint64_t raised_ns() const { return raised_ ? raised_ns_ : 0; }

  void check() {
    if (raised_) {
      throw raise(Error(""));
    }
  }

 private:
  std::mutex mutex_;
  std::vector<Listener*> listeners_;
  std::optional<Error> error_;
  uint64_t raised_ns_ = 0;
  std::atomic<bool> raised_ = false;
};

}  // namespace crossdock
