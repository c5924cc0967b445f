#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "algorithms/engine.h"
#include "core/settings.h"

namespace crossdock {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// One call of the user's.
struct Call {
  const char* title;  // for the profiler
  c10d::OpType type;
  at::Device device;
  bool async;
  std::chrono::milliseconds timeout;
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> results;
};

// What a call does. It may run jobs and use PyTorch.
using Body = std::function<void(Engine&)>;

// Keeps a group's calls on one kind of device in order, and makes their engine when first needed.
class Queue {
 public:
  Queue(Meeting meeting, Settings settings);
  virtual ~Queue() = default;

  // Returns no Work for a call that is not async: it has ended, or is on the current stream.
  virtual WorkPtr submit(Call call, Body body) = 0;

  // Returns a function that blocks until the calls so far have ended.
  virtual std::function<void()> marker() = 0;

  virtual uint64_t peer_bytes_sent() = 0;

  // Waits for the calls so far, and frees the window.
  virtual void release() = 0;

  // These may be called from any thread at any time.
  [[nodiscard]] std::shared_ptr<Engine> engine() const;
  void check() const;
  void abort();

 protected:
  using MakeEngine = std::function<std::shared_ptr<Engine>(const Meeting&)>;

  // Collective. Only from the call whose turn it is.
  std::shared_ptr<Engine> make_engine(std::chrono::milliseconds timeout, const MakeEngine& make);
  void drop_engine();

  const Settings settings_;

 private:
  [[nodiscard]] Error abort_error() const;

  const Meeting meeting_;
  int meetings_ = 0;
  std::atomic<bool> aborted_ = false;
  mutable std::mutex engine_mutex_;
  std::shared_ptr<Engine> engine_;
};

std::unique_ptr<Queue> make_cpu_queue(Meeting meeting, const Settings& settings);
// Null in a build without CUDA.
std::unique_ptr<Queue> make_cuda_queue(Meeting meeting, const Settings& settings);

// What Work::synchronize owes PyTorch's functional collectives.
void forget_in_flight(c10d::Work& work);

}  // namespace crossdock
