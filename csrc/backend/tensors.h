// PyTorch's tensors and reduce ops, in the core's terms.
#pragma once

#include <ATen/core/Tensor.h>

#include "algorithms/operation.h"
#include "algorithms/reduction.h"

namespace crossdock {

DType dtype_of(const at::Tensor& tensor);

at::ScalarType scalar_type_of(DType dtype);

// How a reduce op is computed on a dtype: by one of the core's reductions, for rare dtypes on a wider copy.
class Arithmetic {
 public:
  // Of a copy.
  Arithmetic() = default;
  // Throws if it cannot be.
  Arithmetic(ReduceOp op, at::ScalarType type);

  // Where partial results travel. A partial sum of integers may not fit where their average does.
  [[nodiscard]] Arithmetic in_stages() const;

  [[nodiscard]] Reduction reduction() const { return reduction_; }
  [[nodiscard]] bool converts() const { return carrier_ != type_; }
  [[nodiscard]] at::ScalarType carrier() const { return carrier_; }
  [[nodiscard]] at::Tensor widen(const at::Tensor& tensor) const;
  // What can be copied to a tensor of the user's.
  [[nodiscard]] at::Tensor narrow(const at::Tensor& result) const;

 private:
  at::ScalarType type_ = at::kByte;
  at::ScalarType carrier_ = at::kByte;
  Reduction reduction_;
};

template <class T>
const T& only_one(const std::vector<T>& list) {
  TORCH_CHECK_VALUE(list.size() == 1, "crossdock takes one tensor per rank, not ", list.size());
  return list.front();
}

// Throws for a sparse tensor.
void check_strided(const at::Tensor& tensor);

// Whether a tensor's memory holds its values, in order.
inline bool is_dense(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

// at::empty, for a tensor that may be large.
at::Tensor fresh(at::IntArrayRef sizes, const at::TensorOptions& options);

// The tensor itself if it is dense, or else a dense copy.
at::Tensor dense(const at::Tensor& tensor);

// The tensor itself if it is dense, or else room for its values, which copy_back then gives it.
at::Tensor dense_like(const at::Tensor& tensor);
void copy_back(const at::Tensor& tensor, const at::Tensor& stand_in);

inline Span span_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

}  // namespace crossdock
