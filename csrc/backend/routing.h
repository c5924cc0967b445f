#pragma once

#include <optional>

#include "backend/backend.h"

namespace crossdock {

// One dispatch's plan, and the three passes that replay it. The plan lives in ordinary tensors, so
// any number can be alive.
class Routing {
 public:
  using MaybeTensor = std::optional<at::Tensor>;

  struct Dispatched {
    std::shared_ptr<Routing> routing;
    at::Tensor rows;
    MaybeTensor weights;
    at::Tensor offsets;
    at::Tensor counts;
  };

  // Which gradients autograd will ask for. Ranks must agree on them.
  struct Needs {
    bool rows;
    bool weights;
  };

  // Weights are float32 throughout.
  static Dispatched dispatch(const c10::intrusive_ptr<Backend>& backend, int experts, const at::Tensor& x,
                             const at::Tensor& topk_ids, const MaybeTensor& topk_weights, Needs needs);

  [[nodiscard]] at::Tensor combine(const at::Tensor& y, const MaybeTensor& weights, bool needs_grad) const;

  // The gradients of x and topk_weights, from those of the rows and their weights.
  [[nodiscard]] std::pair<MaybeTensor, MaybeTensor> dispatch_backward(const MaybeTensor& rows,
                                                                      const MaybeTensor& weights) const;

  // The gradient of y and, given y, that of the weights.
  [[nodiscard]] std::pair<at::Tensor, MaybeTensor> combine_backward(const at::Tensor& gradient,
                                                                    const MaybeTensor& weights,
                                                                    const MaybeTensor& y) const;

  [[nodiscard]] bool belongs_to(const Backend& backend, int experts) const {
    return backend_.get() == &backend && plan_.placement.experts == experts;
  }

  Routing(c10::intrusive_ptr<Backend> backend, at::Device device, const Plan& plan);

 private:
  void accept(const RouteSummary& summary, const Roster& roster);
  void run(const char* title, const Body& body) const;
  [[nodiscard]] Operation operation(Kind kind, const at::Tensor& rows, uint8_t flags) const;
  [[nodiscard]] at::Tensor allocate(at::IntArrayRef sizes, at::ScalarType dtype) const;
  void check_rows(const char* argument, const at::Tensor& tensor, int64_t rows) const;
  void check_weights(const char* argument, const MaybeTensor& weights, at::IntArrayRef sizes) const;

  c10::intrusive_ptr<Backend> backend_;
  at::Device device_;
  Plan plan_;
  uint32_t number_ = 0;
  at::Tensor choices_;
  at::Tensor visits_and_entries_;
};

}  // namespace crossdock
