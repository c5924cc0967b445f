#include "backend/tensors.h"

namespace crossdock {
namespace {

DType dtype_of(at::ScalarType type) {
  switch (type) {
    case at::kDouble:
      return DType::kFloat64;
    case at::kFloat:
      return DType::kFloat32;
    case at::kHalf:
      return DType::kFloat16;
    case at::kBFloat16:
      return DType::kBFloat16;
    case at::kChar:
      return DType::kInt8;
    case at::kByte:
      return DType::kUInt8;
    case at::kShort:
      return DType::kInt16;
    case at::kInt:
      return DType::kInt32;
    case at::kLong:
      return DType::kInt64;
    case at::kBool:
      return DType::kBool;
    case at::kComplexHalf:
      return DType::kComplex32;
    case at::kComplexFloat:
      return DType::kComplex64;
    case at::kComplexDouble:
      return DType::kComplex128;
    default:
      return DType::kOther;
  }
}

}  // namespace

DType dtype_of(const at::Tensor& tensor) { return dtype_of(tensor.scalar_type()); }

Reduction reduction_for(ReduceOp op, const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  const bool bitwise = op >= ReduceOp::kAnd;
  const bool linear = op == ReduceOp::kSum || op == ReduceOp::kAverage;
  const DType dtype = dtype_of(c10::toRealValueType(type));
  const bool supported = bitwise ? c10::isIntegralType(type, /*includeBool=*/true)
                                 : dtype != DType::kOther && (linear || !tensor.is_complex()) &&
                                       (type != at::kBool || op != ReduceOp::kAverage);
  TORCH_CHECK_TYPE(supported, "crossdock cannot reduce tensors of ", type, " with op ", name(op));
  if (type == at::kBool && !bitwise) {
    return {DType::kUInt8, op == ReduceOp::kSum || op == ReduceOp::kMax ? ReduceOp::kOr : ReduceOp::kAnd};
  }
  return {dtype, op};
}

at::Tensor dense(const at::Tensor& tensor) {
  return is_dense(tensor) ? tensor : tensor.detach().resolve_conj().resolve_neg().contiguous();
}

}  // namespace crossdock
