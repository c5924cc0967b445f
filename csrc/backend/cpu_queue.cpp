#include <ATen/record_function.h>
#include <pybind11/pybind11.h>

#include <optional>

#include "backend/queue.h"
#include "cpu/engine.h"
#include "cpu/worker.h"

namespace crossdock {
namespace {

// Dropping a tensor takes the GIL, for which a foreign thread would make a new Python thread state each
// time. That takes a lock which a child forked meanwhile inherits, and older Pythons then hang in it.
class LastingThreadState {
 public:
  LastingThreadState() = default;
  LastingThreadState(const LastingThreadState&) = delete;
  LastingThreadState& operator=(const LastingThreadState&) = delete;
  ~LastingThreadState() {
    PyEval_RestoreThread(state_);
    PyThreadState_Clear(state_);
    PyThreadState_DeleteCurrent();
  }

 private:
  PyThreadState* state_ = PyThreadState_New(PyInterpreterState_Main());
};

class CpuWork : public c10d::Work {
 public:
  explicit CpuWork(const Call& call)
      : Work(-1, call.type, call.title, call.inputs),
        results_(call.results),
        future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors())) {}

  std::vector<at::Tensor> result() override { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }
  void synchronize() override { forget_in_flight(*this); }

  void end(const std::exception_ptr& error) {
    if (error) {
      future_->setError(error);
    } else {
      future_->markCompleted(results_);
    }
    finish(error);
  }

 private:
  std::vector<at::Tensor> results_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

class CpuQueue : public Queue {
 public:
  using Queue::Queue;

  WorkPtr submit(Call call, Body body) override {
    if (!call.async) {
      // The same kind of range as a Work records, which is what PyTorch's tools look for.
      at::RecordFunction range(at::RecordScope::USER_SCOPE);
      if (range.isActive()) {
        const std::vector<c10::IValue> inputs(call.inputs.begin(), call.inputs.end());
        range._setAsync();
        range.before(call.title, &inputs);
      }
      worker_.run_here([&] { run(call.timeout, body); });
      return nullptr;
    }
    auto work = c10::make_intrusive<CpuWork>(call);
    // The Work ends outside the call's turn, so that its callbacks may call the group.
    auto error = std::make_shared<std::exception_ptr>();
    worker_.post(
        [this, error, timeout = call.timeout, body = std::move(body)] {
          thread_local const LastingThreadState python;
          try {
            run(timeout, body);
          } catch (...) {
            *error = std::current_exception();
          }
        },
        [work, error] { work->end(*error); });
    return work;
  }

  std::function<void()> marker() override {
    return [this] { worker_.run_here([] {}); };
  }

  uint64_t peer_bytes_sent() override {
    marker()();
    const auto current = engine();
    return current ? current->peer_bytes_sent() : 0;
  }

  void release() override {
    // The worker needs the GIL to end, and a group that Python collects is released with it held.
    std::optional<pybind11::gil_scoped_release> without_gil;
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) {
      without_gil.emplace();
    }
    worker_.stop();
    worker_.run_here([this] { drop_engine(); });
  }

 private:
  void run(std::chrono::milliseconds timeout, const Body& body) {
    std::shared_ptr<Engine> current = engine();
    if (!current) {
      current = make_engine(timeout, [this](const Meeting& meeting) {
        return std::make_shared<cpu::Engine>(meeting, settings_);
      });
    }
    current->set_timeout(timeout);
    body(*current);
  }

  cpu::Worker worker_;
};

}  // namespace

std::unique_ptr<Queue> make_cpu_queue(Meeting meeting, const Settings& settings) {
  return std::make_unique<CpuQueue>(std::move(meeting), settings);
}

}  // namespace crossdock
