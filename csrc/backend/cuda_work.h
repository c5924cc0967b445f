#pragma once

#include "backend/cuda_order.h"
#include "backend/queue.h"

namespace crossdock {

// An async call that has been launched on one of the group's own streams.
class CudaWork : public c10d::Work {
 public:
  // `check` throws if the call is known to have failed.
  CudaWork(Call call, c10::cuda::CUDAStream stream, EventPtr ended, std::function<void()> check);
  ~CudaWork() override;

  bool isCompleted() override;
  [[nodiscard]] bool isSuccess() const override { return !exception(); }
  [[nodiscard]] std::exception_ptr exception() const override;
  std::vector<at::Tensor> result() override { return results_; }

  // These make the current stream wait. Only a timeout makes the host wait too.
  void synchronize() override;
  bool wait(std::chrono::milliseconds timeout) override;
  void blockCurrentStream() override { synchronize(); }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  void hand_tensors_to(c10::cuda::CUDAStream stream);

  std::vector<at::Tensor> inputs_;
  std::vector<at::Tensor> results_;
  c10::cuda::CUDAStream stream_;
  EventPtr ended_;
  std::function<void()> check_;
  bool awaited_ = false;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace crossdock
