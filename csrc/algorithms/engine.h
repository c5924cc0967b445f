#pragma once

#include <chrono>
#include <string_view>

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
    const Fingerprint fingerprint = pack(operation.signature);
    return {.windows = windows_.first.get(),
            .progress = progress_.get(),
            .status = status_.get(),
            .timeout_ns = static_cast<uint64_t>(timeout_.count()),
            .launch = ++launches_,
            .layout = geometry_.layout,
            .rank = monitor_->roster().rank,
            .ending = ending,
            .fingerprint = fingerprint,
            .salt = std::hash<std::string_view>{}(
                {reinterpret_cast<const char*>(fingerprint.data()), sizeof fingerprint}),
            .sent = operation.sent,
            .received = operation.received};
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
