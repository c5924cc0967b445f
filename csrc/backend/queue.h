#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "algorithms/engine.h"
#include "core/settings.h"

namespace crossdock {

class Request;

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

  [[nodiscard]] std::vector<c10::IValue> for_profiler() const { return {inputs.begin(), inputs.end()}; }
};

// What a call does. It may run jobs and use PyTorch.
using Body = std::function<void(Engine&)>;

// One send or recv of the user's.
struct Errand {
  static constexpr int kAnyone = -1;

  bool sends;
  int peer;
  int tag;
  at::Tensor tensor;

  [[nodiscard]] Call call(std::chrono::milliseconds timeout) const;
  [[nodiscard]] Envelope envelope() const;
};

// Keeps a group's calls on one kind of device in order, and makes their engine when first needed.
class Queue {
 public:
  Queue(Meeting meeting, Settings settings);
  virtual ~Queue() = default;

  // These return no Work for a call that is not async: it has ended, or is on the current stream.
  virtual WorkPtr submit(Call call, Body body) = 0;
  virtual WorkPtr submit_collective(Call call, std::vector<Request> requests);

  // Outside that order. Only CUDA's takes several at once.
  virtual WorkPtr post(std::span<const Errand> errands, std::chrono::milliseconds timeout) = 0;

  // Returns a function that blocks until the calls so far have ended, sends and recvs aside.
  virtual std::function<void()> marker() = 0;

  // Blocks until the calls so far have ended and their data has left, but for recvs on the CPU.
  virtual void finish(std::chrono::milliseconds timeout);

  virtual Traffic traffic() = 0;

  // What becomes of the windows of send and recv.
  enum class Messages : uint8_t { kKeep, kAllMatched, kAbandon };

  // Waits like finish, and frees the windows.
  virtual void release(Messages messages, std::chrono::milliseconds timeout) = 0;

  // These may be called from any thread at any time.
  [[nodiscard]] std::shared_ptr<Engine> engine() const;
  void check() const;

 protected:
  using MakeEngine = std::function<std::shared_ptr<Engine>(const Meeting&)>;

  // Collective. Only from the call whose turn it is.
  Meeting next_meeting(const Call& call);
  std::shared_ptr<Engine> make_engine(const Call& call, const MakeEngine& make);
  // Where pairs meet, until their windows are freed.
  [[nodiscard]] Meeting meeting_of_pairs(std::chrono::milliseconds timeout) const;
  void drop_engine(Messages messages);
  // Fails the group for a cause on this rank, and returns its first failure.
  Error fail_here(const std::string& cause) const;  // NOLINT(modernize-use-nodiscard)
  [[nodiscard]] const std::shared_ptr<Alarm>& alarm() const { return meeting_.alarm; }
  [[nodiscard]] Journal& journal() const { return meeting_.lookout->journal(); }

  const Settings settings_;

 private:
  const Meeting meeting_;
  int meetings_ = 0;
  std::atomic<int> releases_ = 0;
  mutable std::mutex engine_mutex_;
  std::shared_ptr<Engine> engine_;
};

std::unique_ptr<Queue> make_cpu_queue(Meeting meeting, const Settings& settings);
// Null in a build without CUDA.
std::unique_ptr<Queue> make_cuda_queue(Meeting meeting, const Settings& settings);

// What Work::synchronize owes PyTorch's functional collectives.
void forget_in_flight(c10d::Work& work);

// For a Work that outlasts the timeout given to its wait().
Error still_running(std::chrono::milliseconds timeout);

}  // namespace crossdock
