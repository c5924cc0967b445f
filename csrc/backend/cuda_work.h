#pragma once

#include <c10/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAStream.h>

#include "backend/queue.h"

namespace crossdock {

// An async call that has been launched on the group's own stream.
class CudaWork : public c10d::Work {
 public:
  CudaWork(Call call, c10::cuda::CUDAStream stream, std::weak_ptr<Engine> engine);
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
  void check() const;

  std::vector<at::Tensor> inputs_;
  std::vector<at::Tensor> results_;
  c10::cuda::CUDAStream stream_;
  c10::cuda::CUDAEvent ended_;
  std::weak_ptr<Engine> engine_;
  bool awaited_ = false;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace crossdock
