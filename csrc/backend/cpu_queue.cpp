#include <ATen/record_function.h>
#include <pybind11/pybind11.h>

#include "backend/cpu_work.h"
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

void keep_thread_state() { thread_local const LastingThreadState python; }

class CpuQueue : public Queue {
 public:
  using Queue::Queue;

  WorkPtr submit(Call call, Body body) override {
    if (!call.async) {
      // The same kind of range as a Work records, which is what PyTorch's tools look for.
      at::RecordFunction range(at::RecordScope::USER_SCOPE);
      if (range.isActive()) {
        const std::vector<c10::IValue> inputs = call.for_profiler();
        range._setAsync();
        range.before(call.title, &inputs);
      }
      worker_->run_here([&] { run(call, body); });
      return nullptr;
    }
    auto work = c10::make_intrusive<PostedWork>(call, worker_);
    // The Work ends outside the call's turn, so that its callbacks may call the group.
    auto error = std::make_shared<std::exception_ptr>();
    auto end = [this, work, error, timeout = call.timeout] {
      work->end(*error, [&](const auto& callbacks) {
        worker_->mind(callbacks, timeout, [this, timeout] { fail_for_callback(timeout); });
      });
    };
    work->number = worker_->post(
        [this, error, call = std::move(call), body = std::move(body)] {
          try {
            run(call, body);
          } catch (...) {
            *error = std::current_exception();
          }
        },
        std::move(end));
    return work;
  }

  WorkPtr post(std::span<const Errand> errands, std::chrono::milliseconds timeout) override {
    std::unique_lock lock(courier_mutex_);
    if (!courier_) {
      courier_ = std::make_shared<cpu::Courier>(meeting_of_pairs(timeout), settings_, keep_thread_state);
    }
    const auto courier = courier_;
    lock.unlock();
    return LetterWork::post(courier, errands.front(), timeout);
  }

  std::function<void()> marker() override {
    return [this] { worker_->run_here([] {}); };
  }

  void finish(std::chrono::milliseconds timeout) override {
    Queue::finish(timeout);
    if (const auto courier = this->courier()) {
      courier->await_pending(/*recvs_too=*/false, timeout);
    }
  }

  Traffic traffic() override {
    marker()();
    const auto courier = this->courier();
    Traffic total = courier ? courier->traffic() : Traffic{};
    if (const auto current = engine()) {
      total.add(current->traffic());
    }
    return total;
  }

  void release(Messages messages, std::chrono::milliseconds timeout) override {
    worker_->stop();
    if (const auto courier = this->courier(); courier && messages != Messages::kKeep) {
      courier->await_pending(/*recvs_too=*/messages == Messages::kAllMatched, timeout);
      courier->close();
      const std::scoped_lock lock(courier_mutex_);
      courier_.reset();
    }
    worker_->run_here([&] { drop_engine(messages); });
  }

 private:
  std::shared_ptr<cpu::Courier> courier() {
    const std::scoped_lock lock(courier_mutex_);
    return courier_;
  }

  void fail_for_callback(std::chrono::duration<double> timeout) const {
    fail_here(text("a future's callback has held up later operations for the timeout of ", timeout.count(),
                   " s; let it wait for their Works, not their futures"));
  }

  void run(const Call& call, const Body& body) {
    std::shared_ptr<Engine> current = engine();
    if (!current) {
      current = make_engine(
          call, [this](const Meeting& meeting) { return std::make_shared<cpu::Engine>(meeting, settings_); });
    }
    current->set_timeout(call.timeout);
    body(*current);
  }

  const std::shared_ptr<cpu::Worker> worker_ = std::make_shared<cpu::Worker>(keep_thread_state);
  std::mutex courier_mutex_;
  std::shared_ptr<cpu::Courier> courier_;
};

}  // namespace

std::unique_ptr<Queue> make_cpu_queue(Meeting meeting, const Settings& settings) {
  return std::make_unique<CpuQueue>(std::move(meeting), settings);
}

}  // namespace crossdock
