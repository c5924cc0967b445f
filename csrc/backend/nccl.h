#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "algorithms/engine.h"

namespace crossdock {

// PyTorch's NCCL backend, as a carrier of a group's CUDA collectives.
class Nccl : private Alarm::Listener {
 public:
  // Collective. Returns null, on all ranks, if the group keeps its collectives.
  static std::unique_ptr<Nccl> start_if_chosen(const Meeting& meeting, const Settings& settings,
                                               at::Device device);

  Nccl(c10::intrusive_ptr<c10d::Backend> backend, std::shared_ptr<Alarm> alarm, at::Device device,
       OnError on_error);
  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;
  ~Nccl() override;

  // The same on all ranks that agree on the operation.
  static bool takes(Reduction reduction);

  // On the current stream.
  void run(const Operation& operation, Reduction reduction, std::chrono::milliseconds timeout);

  [[nodiscard]] int ranks() const { return backend_->getSize(); }

 private:
  void tell_peers(const Error& /*error*/) override {}
  void end_waits() override;

  c10::intrusive_ptr<c10d::Backend> backend_;
  std::shared_ptr<Alarm> alarm_;
  at::Device device_;
  OnError on_error_;
  std::thread aborter_;
};

}  // namespace crossdock
