#pragma once

#include "algorithms/engine.h"
#include "core/settings.h"
#include "cpu/executor.h"

namespace crossdock::cpu {

int usable_cores();

// Runs jobs on the calling thread, through windows in shared memory.
class Engine : public crossdock::Engine {
 public:
  Engine(const Meeting& meeting, const Settings& settings);

  void run(const Operation& operation, const Job& job) override;
  void pack(std::span<const Packing> packings, bool unpacks) override;
  uint64_t peer_bytes_sent() override { return load_word(progress_->peer_bytes_sent); }

 private:
  Workspace workspace_{};
  bool crowded_ = false;
};

}  // namespace crossdock::cpu
