// An operation's fingerprint: what all ranks must agree on before any of them completes it.
#pragma once

#include <array>
#include <string>

#include "core/portable.h"

namespace crossdock {

enum class Kind : uint8_t {
  kBarrier,
  kAllReduce,
  kBroadcast,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kReduce,
  kGather,
  kScatter,
  kRoute,
  kDispatch,
  kCombine,
  kDispatchBackward,
  kCombineBackward,
};

enum class DType : uint8_t {
  kOther,
  kFloat64,
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt8,
  kUInt8,
  kInt16,
  kInt32,
  kInt64,
  kBool,
  kComplex32,
  kComplex64,
  kComplex128,
  kFloat8E4M3,
  kFloat8E5M2,
};

enum class ReduceOp : uint8_t { kNone, kSum, kAverage, kProduct, kMin, kMax, kAnd, kOr, kXor };

// Bits of Signature::flags, for dispatch and combine.
inline constexpr uint8_t kRowsNeedGrad = 1;
inline constexpr uint8_t kWeightsNeedGrad = 2;
inline constexpr uint8_t kWeighted = 4;
inline constexpr uint8_t kWithCapacity = 8;
inline constexpr uint8_t kPadded = 16;
inline constexpr uint8_t kWithScales = 32;
inline constexpr uint8_t kTraced = 64;
inline constexpr uint8_t kByRank = 128;

struct Signature {
  Kind kind = Kind::kBarrier;
  DType dtype = DType::kOther;
  ReduceOp op = ReduceOp::kNone;
  uint8_t flags = 0;
  uint16_t root = 0;      // or a hash of a dispatch's placement and the form of its scales
  uint64_t elements = 0;  // of the whole collective, or of one row
  uint16_t experts = 0;   // or how many tensors a collective has packed
  uint8_t top_k = 0;
  uint32_t routing = 0;  // which dispatch this belongs to, modulo 2^24; or a hash of those tensors' sizes
};

// A signature as it travels, 48 bits to a word. The last word differs by pair of ranks: the bytes
// that one sends to the other.
inline constexpr int kFingerprintWords = 4;
inline constexpr int kFingerprintBits = 48;
using Fingerprint = std::array<uint64_t, kFingerprintWords>;

constexpr Fingerprint pack(const Signature& s) {
  auto field = [](auto value, int shift) { return static_cast<uint64_t>(value) << shift; };
  return {field(s.kind, 0) | field(s.dtype, 8) | field(s.op, 16) | field(s.flags, 24) | field(s.root, 32),
          s.elements, field(s.experts, 0) | field(s.top_k, 16) | field(s.routing & 0xffffff, 24), 0};
}

// What a send and its recv must agree on.
struct Envelope {
  uint64_t bytes;
  uint64_t label;

  static constexpr Envelope of(uint64_t bytes, DType dtype, int32_t tag) {
    return {bytes, (static_cast<uint64_t>(dtype) << 32) | static_cast<uint32_t>(tag)};
  }
  [[nodiscard]] constexpr DType dtype() const { return static_cast<DType>(label >> 32); }
  [[nodiscard]] constexpr int32_t tag() const { return static_cast<int32_t>(label); }
  constexpr bool operator==(const Envelope&) const = default;
};

Signature unpack(const Fingerprint& words);

const char* name(Kind kind);
const char* name(DType dtype);
const char* name(ReduceOp op);

// For example "all_reduce(float32, 1024 elements, sum)".
std::string describe(const Signature& signature);
// For example "(float32, 4096 bytes, tag 0)".
std::string describe(const Envelope& envelope);

}  // namespace crossdock
