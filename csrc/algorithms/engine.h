#pragma once

#include <chrono>

#include "algorithms/job.h"
#include "transport/monitor.h"
#include "transport/windows.h"

namespace crossdock {

// One rank's window of a group, and the executors that run jobs on it. Making one is collective.
// One thread at a time may run jobs.
class Engine {
 public:
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  virtual ~Engine() = default;

  // On the CPU this returns when the job is done. On a GPU it returns once the job is launched,
  // except for a Route, which it waits for. Throws the group's failure, if it is known.
  virtual void run(const Operation& operation, const Job& job) = 0;

  // Counts finished jobs only.
  virtual uint64_t peer_bytes_sent() = 0;

  [[nodiscard]] const Geometry& geometry() const { return geometry_; }
  [[nodiscard]] Monitor& monitor() { return *monitor_; }
  [[nodiscard]] const RouteSummary& last_route() const { return status_->route; }
  void set_timeout(std::chrono::nanoseconds timeout) { timeout_ = timeout; }

 protected:
  Engine() = default;

  Context context_for(const Operation& operation, Ending ending) {
    const Station station{windows_.first.get(), progress_.get(), status_.get(), geometry_.layout,
                          monitor_->roster().rank};
    return make_context(station, operation, timeout_, ++launches_, ending);
  }

  Windows windows_;
  Geometry geometry_{};
  std::shared_ptr<Progress> progress_;
  std::shared_ptr<Status> status_;
  std::unique_ptr<Monitor> monitor_;

 private:
  std::chrono::nanoseconds timeout_{};
  uint64_t launches_ = 0;
};

}  // namespace crossdock
