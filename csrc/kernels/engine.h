#pragma once

#include "algorithms/engine.h"
#include "core/settings.h"
#include "kernels/launch.h"

namespace crossdock::gpu {

// Before a launch that posts commands, because under CUDA_LAUNCH_BLOCKING that returns only when the kernel
// has ended. `port` is null while it is being made.
void alert_proxy(CommandQueue& commands, Doorbell& doorbell, Port* port, int track, const Context& context,
                 cudaStream_t stream);

// Runs jobs as kernels on one GPU, which must be current in every call.
class Engine : public crossdock::Engine {
 public:
  // `stream` is used for the set-up, and for jobs until the next use_stream.
  Engine(const Meeting& meeting, const Settings& settings, int device, cudaStream_t stream);

  // The caller orders jobs on different streams.
  void use_stream(cudaStream_t stream) { stream_ = stream; }

  void run(const Operation& operation, const Job& job) override;
  void pack(std::span<const Packing> packings, bool unpacks) override {
    launch_packing(packings, unpacks, stream_);
  }
  uint64_t peer_bytes_sent() override;
  [[nodiscard]] int sms() const { return grid_.sms; }

 private:
  void allocate_private_memory(uint64_t first_sequence);
  void allocate_fabric(const Atlas& atlas);
  bool try_gpu_windows(Mesh& mesh, uint64_t bytes, int device, const Settings& settings);
  void await_report(uint64_t launch);

  cudaStream_t stream_;
  Ending ending_;
  Grid grid_{};
  std::shared_ptr<Span> tables_;
  std::shared_ptr<Atlas> atlas_;
  std::shared_ptr<CommandQueue> commands_;
};

}  // namespace crossdock::gpu
