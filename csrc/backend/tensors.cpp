#include "backend/tensors.h"

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <sys/mman.h>

#include <algorithm>

namespace crossdock {
namespace {

// In the order of DType, after kOther.
constexpr std::array kScalarTypes{at::kDouble,        at::kFloat,         at::kHalf,        at::kBFloat16,
                                  at::kChar,          at::kByte,          at::kShort,       at::kInt,
                                  at::kLong,          at::kBool,          at::kComplexHalf, at::kComplexFloat,
                                  at::kComplexDouble, at::kFloat8_e4m3fn, at::kFloat8_e5m2};

DType dtype_of(at::ScalarType type) {
  const auto* found = std::ranges::find(kScalarTypes, type);
  return found == kScalarTypes.end() ? DType::kOther : static_cast<DType>(found - kScalarTypes.begin() + 1);
}

}  // namespace

DType dtype_of(const at::Tensor& tensor) { return dtype_of(tensor.scalar_type()); }

at::ScalarType scalar_type_of(DType dtype) { return kScalarTypes.at(std::to_underlying(dtype) - 1); }

Arithmetic::Arithmetic(ReduceOp op, at::ScalarType type) : type_(type), carrier_(type) {
  const bool bitwise = op >= ReduceOp::kAnd;
  const bool orders = op == ReduceOp::kMin || op == ReduceOp::kMax;
  const bool integral = c10::isIntegralType(type, /*includeBool=*/true);
  DType dtype = dtype_of(c10::toRealValueType(type));
  if (c10::isBarebonesUnsignedType(type)) {
    // Sums, products and bits are those of the signed type.
    const bool wraps = !orders && op != ReduceOp::kAverage;
    carrier_ = wraps ? type : at::kLong;
    dtype = std::array{DType::kInt16, DType::kInt32, DType::kInt64}[wraps ? at::elementSize(type) / 4 : 2];
  } else if (dtype == DType::kOther && c10::isFloat8Type(type)) {
    carrier_ = at::kFloat;
    dtype = DType::kFloat32;
  }
  const bool averages = type != at::kBool && type != at::kUInt64;
  const bool supported = bitwise ? integral
                                 : dtype != DType::kOther && (averages || op != ReduceOp::kAverage) &&
                                       (!c10::isComplexType(type) || op <= ReduceOp::kAverage);
  TORCH_CHECK_TYPE(supported, "crossdock cannot reduce tensors of ", type, " with op ", name(op));
  reduction_ = {dtype, op};
  if (type == at::kBool && !bitwise) {
    reduction_ = {DType::kUInt8,
                  op == ReduceOp::kSum || op == ReduceOp::kMax ? ReduceOp::kOr : ReduceOp::kAnd};
  }
}

Arithmetic Arithmetic::in_stages() const {
  Arithmetic staged = *this;
  if (reduction_.op == ReduceOp::kAverage && c10::isIntegralType(type_, /*includeBool=*/false)) {
    staged.carrier_ = at::kLong;
    staged.reduction_.dtype = DType::kInt64;
  }
  return staged;
}

// With its top bit flipped, a uint64 has its order as an int64.
at::Tensor Arithmetic::widen(const at::Tensor& tensor) const {
  if (!converts()) {
    return tensor;
  }
  return type_ == at::kUInt64 ? tensor.view(at::kLong).bitwise_xor(INT64_MIN) : tensor.to(carrier_);
}

at::Tensor Arithmetic::narrow(const at::Tensor& result) const {
  return converts() && type_ == at::kUInt64 ? result.bitwise_xor(INT64_MIN).view(type_) : result;
}

void check_strided(const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(tensor.layout() == at::kStrided, "crossdock takes dense tensors, not ", tensor.layout());
}

at::Tensor fresh(at::IntArrayRef sizes, const at::TensorOptions& options) {
  constexpr uint64_t kHugePage = 2 * kMiB;
  at::Tensor tensor = at::empty(sizes, options);
  // Faulting new memory in by small pages takes many times as long as filling it.
  if (tensor.is_cpu() && tensor.nbytes() >= 2 * kHugePage) {
    const Span span = span_of(tensor);
    const uint64_t skipped = -reinterpret_cast<uintptr_t>(span.data) % kHugePage;
    madvise(span.data + skipped, round_down(span.bytes - skipped, kHugePage), MADV_HUGEPAGE);
  }
  return tensor;
}

at::Tensor dense(const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(!tensor.key_set().has(c10::DispatchKey::Python) || tensor.numel() == 0 ||
                       tensor.storage().data() != nullptr,
                   "this tensor only wraps another: pass the result of its wait() or to_local()");
  return is_dense(tensor) ? tensor : tensor.detach().resolve_conj().resolve_neg().contiguous();
}

at::Tensor dense_like(const at::Tensor& tensor) {
  return is_dense(tensor) ? tensor : fresh(tensor.sizes(), tensor.options());
}

void copy_back(const at::Tensor& tensor, const at::Tensor& stand_in) {
  if (!stand_in.is_same(tensor)) {
    // Communication is invisible to autograd, and may write to tensors made in inference mode.
    const c10::InferenceMode inference;
    tensor.copy_(stand_in);
  }
}

}  // namespace crossdock
