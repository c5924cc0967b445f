#pragma once

#include "backend/queue.h"
#include "backend/tensors.h"
#include "cpu/courier.h"
#include "cpu/worker.h"

namespace crossdock {

// An async call on CPU tensors. Its future is made when it is first asked for.
class CpuWork : public c10d::Work {
 public:
  explicit CpuWork(const Call& call) : Work(-1, call.type, call.title, call.inputs), results_(call.results) {}

  std::vector<at::Tensor> result() override { return results_; }
  void synchronize() override { forget_in_flight(*this); }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const std::scoped_lock lock(mutex_);
    if (!future_) {
      future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
      if (ender_ != std::thread::id()) {
        complete_future();
      }
    }
    return future_;
  }

  // `mind` is given what runs the future's callbacks, if there can be any.
  template <class Mind>
  void end(const std::exception_ptr& error, const Mind& mind) {
    std::unique_lock lock(mutex_);
    error_ = error;
    ender_ = std::this_thread::get_id();
    const bool has_future = !!future_;
    lock.unlock();
    if (has_future) {
      mind([this] { complete_future(); });
    }
    finish(error);
  }

 protected:
  // A Work ends after its callbacks, so a wait from one of those must not block. Throws if the call failed.
  bool has_ended_here() {
    const std::scoped_lock lock(mutex_);
    const bool here = ender_ == std::this_thread::get_id() && !completed_;
    if (here && error_) {
      std::rethrow_exception(error_);
    }
    return here;
  }

 private:
  void complete_future() { error_ ? future_->setError(error_) : future_->markCompleted(results_); }

  std::vector<at::Tensor> results_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  std::exception_ptr error_;
  std::thread::id ender_;
};

// A call that a Worker has yet to run.
class PostedWork : public CpuWork {
 public:
  PostedWork(const Call& call, std::weak_ptr<cpu::Worker> worker)
      : CpuWork(call), worker_(std::move(worker)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    if (has_ended_here()) {
      return true;
    }
    if (const auto worker = worker_.lock(); worker && timeout == kNoTimeout && process_ == this_process()) {
      // The caller's dispatch modes would see the call's own operators, but only sometimes.
      const c10::impl::ForceDispatchKeyGuard as_on_worker(c10::default_included_set,
                                                          c10::default_excluded_set);
      worker->help(number);
    }
    return CpuWork::wait(timeout);
  }

  std::atomic<uint64_t> number = 0;

 private:
  std::weak_ptr<cpu::Worker> worker_;
  pid_t process_ = this_process();
};

// A send or recv. Its timeout runs from the first wait, so a recv may be posted long before it is due.
class LetterWork : public CpuWork {
 public:
  static WorkPtr post(const std::shared_ptr<cpu::Courier>& courier, const Errand& errand,
                      std::chrono::milliseconds timeout);

  LetterWork(const Call& call, std::shared_ptr<cpu::Courier> courier)
      : CpuWork(call), courier_(std::move(courier)), timeout_(call.timeout) {}

  [[nodiscard]] int sourceRank() const override { return source_; }

  bool isCompleted() override {
    courier_->watch(letter_, std::nullopt);
    return CpuWork::isCompleted();
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    courier_->watch(letter_, timeout_);
    return CpuWork::getFuture();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    if (has_ended_here()) {
      return true;
    }
    if (!letter_->ended) {
      const bool limited = timeout > kNoTimeout;
      courier_->watch(letter_, limited ? std::nullopt : std::optional(timeout_));
      if (!courier_->await(*letter_, limited ? Clock::now() + timeout : Clock::time_point::max())) {
        throw still_running(timeout);
      }
    }
    return CpuWork::wait(kNoTimeout);
  }

 private:
  std::shared_ptr<cpu::Courier> courier_;
  cpu::LetterPtr letter_ = std::make_shared<cpu::Letter>();
  std::chrono::milliseconds timeout_;
  std::atomic<int> source_ = Errand::kAnyone;
};

inline WorkPtr LetterWork::post(const std::shared_ptr<cpu::Courier>& courier, const Errand& errand,
                                std::chrono::milliseconds timeout) {
  auto work = c10::make_intrusive<LetterWork>(errand.call(timeout), courier);
  const at::Tensor stand_in = errand.sends ? dense(errand.tensor) : dense_like(errand.tensor);
  cpu::Letter& letter = *work->letter_;
  letter.sends = errand.sends;
  letter.peer = errand.peer;
  letter.envelope = errand.envelope();
  letter.span = span_of(stand_in);
  letter.on_end = [work, errand, stand_in](int peer, std::exception_ptr error) {
    try {
      if (!errand.sends && !error) {
        copy_back(errand.tensor, stand_in);
      }
    } catch (...) {
      error = std::current_exception();
    }
    work->source_ = peer;
    work->end(error, [&](const auto& callbacks) { work->courier_->mind(callbacks); });
  };
  courier->post(work->letter_);
  return work;
}

}  // namespace crossdock
