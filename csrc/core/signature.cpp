#include "core/signature.h"

#include "core/error.h"

namespace crossdock {
namespace {

template <class Enum, size_t kCount>
const char* look_up(Enum value, const std::array<const char*, kCount>& names) {
  const auto index = static_cast<size_t>(value);
  return index < kCount ? names[index] : "unknown";
}

std::string describe_routed(const Signature& s) {
  return text(
      "routing ", s.routing, ", ", name(s.dtype), ", width ", s.elements, ", top-", int{s.top_k}, " of ",
      s.experts, " experts", (s.flags & kWeighted) != 0 ? ", weighted" : "",
      (s.flags & kRowsNeedGrad) != 0 ? ", requires_grad" : "",
      (s.flags & kWeightsNeedGrad) != 0 ? ", weights with requires_grad" : "",
      (s.flags & kWithCapacity) != 0 ? ", with capacity" : "", (s.flags & kPadded) != 0 ? ", aligned" : "",
      (s.flags & kWithScales) != 0 ? ", with scales" : "",
      (s.flags & kTraced) != 0 ? ", through deep_ep" : "", (s.flags & kByRank) != 0 ? ", by rank" : "",
      s.root != 0 ? text(", layout that hashes to ", s.root) : "");
}

std::string describe_collective(const Signature& s) {
  std::string details = name(s.dtype);
  if (s.kind != Kind::kAllToAll) {
    details += text(", ", s.elements, " elements");
  }
  if (s.experts != 0) {
    details += text(" in ", s.experts, " tensors whose sizes hash to ", s.routing);
  }
  if (s.op != ReduceOp::kNone) {
    details += text(", ", name(s.op));
  }
  if (s.kind == Kind::kBroadcast || s.kind >= Kind::kReduce) {
    details += text(", root ", s.root);
  }
  return details;
}

}  // namespace

Signature unpack(const Fingerprint& words) {
  return {.kind = static_cast<Kind>(words[0] & 0xff),
          .dtype = static_cast<DType>(words[0] >> 8 & 0xff),
          .op = static_cast<ReduceOp>(words[0] >> 16 & 0xff),
          .flags = static_cast<uint8_t>(words[0] >> 24),
          .root = static_cast<uint16_t>(words[0] >> 32),
          .elements = words[1],
          .experts = static_cast<uint16_t>(words[2]),
          .top_k = static_cast<uint8_t>(words[2] >> 16),
          .routing = static_cast<uint32_t>(words[2] >> 24)};
}

const char* name(Kind kind) {
  return look_up(kind, std::array{"barrier", "all_reduce", "broadcast", "all_gather", "reduce_scatter",
                                  "all_to_all", "reduce", "gather", "scatter", "dispatch", "dispatch",
                                  "combine", "dispatch_backward", "combine_backward"});
}

const char* name(DType dtype) {
  return look_up(dtype, std::array{"another dtype", "float64", "float32", "float16", "bfloat16", "int8",
                                   "uint8", "int16", "int32", "int64", "bool", "complex32", "complex64",
                                   "complex128", "float8_e4m3fn", "float8_e5m2"});
}

const char* name(ReduceOp op) {
  return look_up(op, std::array{"none", "sum", "avg", "product", "min", "max", "band", "bor", "bxor"});
}

std::string describe(const Envelope& envelope) {
  return text("(", name(envelope.dtype()), ", ", envelope.bytes, " bytes, tag ", envelope.tag(), ")");
}

std::string describe(const Signature& signature) {
  if (signature.kind == Kind::kBarrier) {
    return name(signature.kind);
  }
  return text(name(signature.kind), "(",
              signature.kind >= Kind::kRoute ? describe_routed(signature) : describe_collective(signature),
              ")");
}

}  // namespace crossdock
