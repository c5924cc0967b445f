#pragma once

#include <mutex>
#include <optional>
#include <thread>

#include "core/atomics.h"
#include "core/status.h"
#include "transport/mesh.h"

namespace crossdock {

// Keeps a window's first failure and spreads it to every rank. Its thread makes no CUDA call, so it
// runs even while a kernel blocks the others.
class Monitor {
 public:
  // Kernels cannot wake a thread, so with `watch_kernels` it also looks at `status` on a timer.
  Monitor(Mesh mesh, Status& status, bool watch_kernels);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  ~Monitor();

  [[nodiscard]] const Roster& roster() const { return mesh_.roster(); }

  // Ends every wait of the window, on all ranks. Only the first failure is kept.
  void fail(const Error& error);

  void check() {
    if (load_flag(status_.abort) != 0 || load_flag(status_.faulted) != 0) {
      throw failure();
    }
  }

 private:
  Error failure();
  void watch(int tick_ms);
  // Returns false once the peer has closed its socket.
  bool listen_to(int peer);

  Mesh mesh_;
  Status& status_;
  Descriptor stop_;
  std::mutex mutex_;
  std::optional<Error> failure_;
  std::thread thread_;
};

}  // namespace crossdock
