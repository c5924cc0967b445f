#pragma once

#include <chrono>

#include "algorithms/job.h"
#include "core/traffic.h"
#include "transport/monitor.h"
#include "transport/network.h"

namespace crossdock {

// One rank's window of a group, and the executors that run jobs on it. Making one is collective.
// One thread at a time may run jobs.
class Engine {
 public:
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  virtual ~Engine() = default;

  // On the CPU this returns when the job is done. On a GPU it returns once the job is launched,
  // except for a route, which it waits for. Throws the group's failure, if it is known.
  virtual void run(const Operation& operation, const Job& job) = 0;

  // In order with the jobs. All have the same number of rows.
  virtual void pack(std::span<const Packing> packings, bool unpacks) = 0;

  // These count finished jobs only.
  virtual uint64_t peer_bytes_sent() = 0;
  uint64_t network_bytes_sent() { return monitor_->port() != nullptr ? monitor_->port()->bytes_sent() : 0; }
  Traffic traffic() {
    return {geometry_.layout.window_bytes(), peer_bytes_sent(), network_bytes_sent(), network_};
  }

  // The wire's name, or null on one host.
  [[nodiscard]] const char* network() const { return network_; }
  [[nodiscard]] const Geometry& geometry() const { return geometry_; }
  [[nodiscard]] const Station& station() const { return station_; }
  [[nodiscard]] Monitor& monitor() { return *monitor_; }
  [[nodiscard]] const RouteSummary& last_route() const { return status_->route; }
  [[nodiscard]] std::vector<int32_t> last_counts(int experts) const {
    return {status_->counts.begin(), status_->counts.begin() + experts};
  }
  // Throws, once, if a dispatch with a capacity has been refused. That does not fail the group.
  void check_admission() {
    if (load_flag(status_->refused) != 0) {
      const Error refusal = status_->refusal.refusal(monitor_->roster());
      store_flag(status_->refused, 0);
      throw Error(refusal);
    }
  }
  void set_timeout(std::chrono::nanoseconds timeout) { timeout_ = timeout; }

 protected:
  Engine() = default;

  // The end of the set-up. `port` is null on one host, and else `atlas` is where executors can read it.
  void start(Mesh mesh, std::unique_ptr<Port> port, const Atlas* atlas, bool on_gpu,
             const Settings& settings) {
    journal_ = mesh.meeting().is_pair ? nullptr : &mesh.meeting().lookout->journal();
    on_gpu_ = on_gpu;
    first_sequence_ = settings.first_sequence;
    const Windows& polled = port ? boards_ : windows_;
    station_ = {polled.first.get(), progress_.get(),    status_.get(),
                geometry_.layout,   mesh.roster().rank, mesh.seat()};
    if (port) {
      station_.far = {atlas, windows_.first.get(), port->commands(), &port->doorbell(), geometry_.host};
    }
    monitor_ = std::make_unique<Monitor>(std::move(mesh), std::move(port), *status_, on_gpu);
  }

  Context context_for(const Operation& operation, Ending ending) {
    if (journal_ != nullptr) {
      journal_->record(
          {.on_gpu = on_gpu_, .number = first_sequence_ + launches_, .signature = operation.signature});
    }
    return make_context(station_, operation, timeout_, ++launches_, ending);
  }

  Windows windows_;
  Windows boards_;
  Geometry geometry_{};
  const char* network_ = nullptr;
  std::shared_ptr<Progress> progress_;
  std::shared_ptr<Status> status_;
  std::unique_ptr<Monitor> monitor_;

 private:
  Station station_{};
  std::chrono::nanoseconds timeout_{};
  uint64_t launches_ = 0;
  uint64_t first_sequence_ = 0;
  Journal* journal_ = nullptr;
  bool on_gpu_ = false;
};

}  // namespace crossdock
