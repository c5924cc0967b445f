// Every operation leaves its fingerprint with every peer. Each word carries the low bits of the
// sequence number, so no fence is needed to publish it.
#pragma once

#include "algorithms/operation.h"
#include "core/atomics.h"

namespace crossdock {

inline constexpr uint64_t kFingerprintMask = (uint64_t{1} << kFingerprintBits) - 1;

// Never zero, and different from that of the last operation in the same half.
constexpr uint64_t fingerprint_stamp(uint64_t sequence) {
  return (sequence | uint64_t{1} << (63 - kFingerprintBits)) << kFingerprintBits;
}

CROSSDOCK_SHARED uint64_t* fingerprint_in(const Context& context, uint64_t sequence, int seat, int writer) {
  return reinterpret_cast<uint64_t*>(context.windows + context.layout.half(seat, sequence) +
                                     Layout::fingerprint(writer));
}

// Word `i` of the fingerprint that goes with the spans between this rank and `peer`.
CROSSDOCK_SHARED uint64_t fingerprint_word(const Context& context, const Spans& spans, int peer, int i) {
  return (i == kFingerprintWords - 1 ? spans[peer].bytes : context.fingerprint[i]) & kFingerprintMask;
}

enum class Verdict : uint8_t { kAbsent, kAgrees, kDiffers };

CROSSDOCK_SHARED Verdict compare_fingerprint(const Context& context, uint64_t sequence, int peer) {
  uint64_t* words = fingerprint_in(context, sequence, context.seat, peer);
  uint64_t differences = 0;
  CROSSDOCK_UNROLL
  for (int i = 0; i < kFingerprintWords; ++i) {
    differences |= load_word(words[i]) ^ fingerprint_stamp(sequence) ^
                   fingerprint_word(context, context.received, peer, i);
  }
  if (differences > kFingerprintMask) {
    return Verdict::kAbsent;
  }
  return differences == 0 ? Verdict::kAgrees : Verdict::kDiffers;
}

}  // namespace crossdock
