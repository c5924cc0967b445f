#pragma once

#include <thread>

#include "core/atomics.h"
#include "core/status.h"
#include "transport/mesh.h"
#include "transport/port.h"

namespace crossdock {

// Finds a window's failures, and spreads the group's first to every rank of the window. Its thread makes no
// CUDA call, so it runs even while a kernel blocks the others.
class Monitor : private Alarm::Listener {
 public:
  // `port` is for a group that spans hosts. Kernels cannot wake a thread, so with `watch_kernels` it also
  // looks at `status` on a timer.
  Monitor(Mesh mesh, std::unique_ptr<Port> port, Status& status, bool watch_kernels);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  ~Monitor() override;

  [[nodiscard]] const Roster& roster() const { return mesh_.roster(); }
  [[nodiscard]] Port* port() const { return port_.get(); }

  // Ends every wait of the group, on all ranks. Only the first failure is kept.
  void fail(const Error& error) { mesh_.meeting().fail(error); }

  void check() {
    if (load_flag(status_.abort) != 0 || load_flag(status_.faulted) != 0) {
      throw failure();
    }
  }

 private:
  // A word of `status_` to be set later.
  struct Verdict {
    Clock::time_point due;
    uint32_t* word;
    uint32_t value;
  };

  void tell_peers(const Error& error) override;
  void end_waits() override { store_flag(status_.abort, 1); }
  Error failure();
  void watch(bool watch_kernels);
  // Returns false once the seat has closed its socket.
  bool listen_to(int seat);
  void tell_neighbours(std::string_view words);
  void read_news();
  void hear(int peer, const std::string& last_words);
  void note_absence(int peer);

  Mesh mesh_;
  std::unique_ptr<Port> port_;
  Status& status_;
  Descriptor stop_;
  std::shared_ptr<void> page_;
  // The thread's own.
  std::vector<bool> said_goodbye_;
  std::vector<Verdict> verdicts_;
  std::thread thread_;
};

// For a failed kernel that holds its stream.
[[noreturn]] void end_process(const Error& cause, const Meeting& meeting);

}  // namespace crossdock
