#pragma once

#include "algorithms/engine.h"
#include "core/settings.h"
#include "cpu/crew.h"
#include "cpu/executor.h"

namespace crossdock::cpu {

// Runs jobs on the calling thread, with helpers for long ones, through windows in shared memory.
class Engine : public crossdock::Engine {
 public:
  Engine(const Meeting& meeting, const Settings& settings);

  void run(const Operation& operation, const Job& job) override;
  void pack(std::span<const Packing> packings, bool unpacks) override;
  uint64_t peer_bytes_sent() override { return load_word(progress_->peer_bytes_sent); }

 private:
  std::unique_ptr<Crew> crew_;
  std::vector<Workspace> workspaces_;
  bool crowded_ = false;
};

}  // namespace crossdock::cpu
