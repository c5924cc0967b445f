// PyTorch's tensors and reduce ops, in the core's terms.
#pragma once

#include <ATen/core/Tensor.h>

#include "algorithms/operation.h"
#include "algorithms/reduction.h"

namespace crossdock {

DType dtype_of(const at::Tensor& tensor);

// How a reduce op is computed on a dtype. Throws if it cannot be.
Reduction reduction_for(ReduceOp op, const at::Tensor& tensor);

// Whether a tensor's memory holds its values, in order.
inline bool is_dense(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

// The tensor itself if it is dense, or else a dense copy.
at::Tensor dense(const at::Tensor& tensor);

inline Span span_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

}  // namespace crossdock
