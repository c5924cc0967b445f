// The arithmetic of reductions. Executors supply the loops.
#pragma once

#include "algorithms/elements.h"
#include "core/signature.h"

namespace crossdock {

struct Reduction {
  DType dtype = DType::kOther;
  ReduceOp op = ReduceOp::kNone;
  uint16_t divisor = 0;  // of an average; zero: the number of inputs

  [[nodiscard]] constexpr bool is_copy() const { return op == ReduceOp::kNone; }
  // What to divide the fold of some inputs by, or zero.
  [[nodiscard]] constexpr int divisor_for(int inputs) const {
    return op != ReduceOp::kAverage ? 0 : (divisor != 0 ? divisor : inputs);
  }
};

// Inputs are folded in order, in the wide type, and rounded once. Weights apply to floating-point
// sums only.
template <class T, ReduceOp kOp>
struct Reducer {
  using Value = T;
  using Wide = Element<T>::Wide;
  static constexpr bool kWeighs = kOp == ReduceOp::kSum && std::is_floating_point_v<Wide>;

  CROSSDOCK_SHARED static Wide start(Wide wide, float weight) {
    if constexpr (kWeighs) {
      return wide * weight;
    } else {
      return wide;
    }
  }

  CROSSDOCK_SHARED static Wide fold(Wide a, Wide value, float weight) {
    const Wide b = start(value, weight);
    if constexpr (kOp == ReduceOp::kSum) {
      return static_cast<Wide>(wrapping(a) + wrapping(b));
    } else if constexpr (kOp == ReduceOp::kProduct) {
      return static_cast<Wide>(wrapping(a) * wrapping(b));
    } else if constexpr (kOp == ReduceOp::kMin) {
      return a < b || is_nan(a) ? a : b;
    } else if constexpr (kOp == ReduceOp::kMax) {
      return a > b || is_nan(a) ? a : b;
    } else if constexpr (kOp == ReduceOp::kAnd) {
      return a & b;
    } else if constexpr (kOp == ReduceOp::kOr) {
      return a | b;
    } else {
      return a ^ b;
    }
  }

 private:
  // NOLINTNEXTLINE(misc-redundant-expression): std::isnan does not take integers in kernels
  CROSSDOCK_SHARED static bool is_nan(Wide value) { return value != value; }

  CROSSDOCK_SHARED static auto wrapping(Wide value) {
    if constexpr (std::is_integral_v<Wide>) {
      return static_cast<std::make_unsigned_t<Wide>>(value);
    } else {
      return value;
    }
  }
};

constexpr bool is_row_dtype(DType dtype) {
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16 || dtype == DType::kFloat32;
}

constexpr bool is_row_sum(Reduction reduction) {
  return reduction.op == ReduceOp::kSum && is_row_dtype(reduction.dtype);
}

// Calls `use` with the Reducer that sums a dtype of expert rows.
template <class Use>
CROSSDOCK_SHARED void with_row_summer(DType dtype, Use use) {
  if (dtype == DType::kBFloat16) {
    use(Reducer<BFloat16, ReduceOp::kSum>{});
  } else if (dtype == DType::kFloat16) {
    use(Reducer<Float16, ReduceOp::kSum>{});
  } else {
    use(Reducer<float, ReduceOp::kSum>{});
  }
}

template <class T, class Use>
CROSSDOCK_SHARED void with_arithmetic(ReduceOp op, Use use) {
  switch (op) {
    case ReduceOp::kProduct:
      return use(Reducer<T, ReduceOp::kProduct>{});
    case ReduceOp::kMin:
      return use(Reducer<T, ReduceOp::kMin>{});
    case ReduceOp::kMax:
      return use(Reducer<T, ReduceOp::kMax>{});
    default:
      return use(Reducer<T, ReduceOp::kSum>{});
  }
}

// Calls `use` with the Reducer for a reduction. An average is a sum that the caller divides.
template <class Use>
CROSSDOCK_SHARED void with_reducer(Reduction reduction, Use use) {
  switch (reduction.op) {
    case ReduceOp::kAnd:
      return use(Reducer<uint8_t, ReduceOp::kAnd>{});
    case ReduceOp::kOr:
      return use(Reducer<uint8_t, ReduceOp::kOr>{});
    case ReduceOp::kXor:
      return use(Reducer<uint8_t, ReduceOp::kXor>{});
    default:
      break;
  }
  switch (reduction.dtype) {
    case DType::kBFloat16:
      return with_arithmetic<BFloat16>(reduction.op, use);
    case DType::kFloat16:
      return with_arithmetic<Float16>(reduction.op, use);
    case DType::kFloat32:
      return with_arithmetic<float>(reduction.op, use);
    case DType::kFloat64:
      return with_arithmetic<double>(reduction.op, use);
    case DType::kFloat8E4M3:
      return with_arithmetic<Float8E4M3>(reduction.op, use);
    case DType::kFloat8E5M2:
      return with_arithmetic<Float8E5M2>(reduction.op, use);
    case DType::kInt8:
      return with_arithmetic<int8_t>(reduction.op, use);
    case DType::kInt16:
      return with_arithmetic<int16_t>(reduction.op, use);
    case DType::kInt32:
      return with_arithmetic<int32_t>(reduction.op, use);
    case DType::kInt64:
      return with_arithmetic<int64_t>(reduction.op, use);
    default:
      return with_arithmetic<uint8_t>(reduction.op, use);
  }
}

}  // namespace crossdock
