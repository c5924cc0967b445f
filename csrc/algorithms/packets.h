// Loads and stores for the direct algorithm.
#pragma once

#include "core/atomics.h"

namespace crossdock {

// Two words. Each is atomic; the pair is not.
struct alignas(16) Packet {
  uint64_t low;
  uint64_t high;
};

CROSSDOCK_SHARED Packet load_packet(Packet& packet) {
#ifdef __CUDA_ARCH__
  Packet seen;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(seen.low), "=l"(seen.high)
               : "l"(&packet));
  return seen;
#else
  return {load_word(packet.low), load_word(packet.high)};
#endif
}

CROSSDOCK_SHARED void store_packet(Packet& packet, Packet value) {
#ifdef __CUDA_ARCH__
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(&packet), "l"(value.low),
               "l"(value.high));
#else
  store_word(packet.low, value.low);
  store_word(packet.high, value.high);
#endif
}

struct [[gnu::may_alias]] Word {
  uint64_t value;
};

// The first eight of `bytes` bytes, or all if there are fewer, at any address.
CROSSDOCK_SHARED uint64_t load_bytes(const std::byte* from, uint32_t bytes) {
  Word word{};
  if (bytes >= sizeof word && is_aligned(from, sizeof word)) {
    return reinterpret_cast<const Word*>(from)->value;
  }
  CROSSDOCK_NO_UNROLL
  for (uint32_t i = 0; i < lesser(bytes, sizeof word); ++i) {
    word.value |= static_cast<uint64_t>(from[i]) << (8 * i);
  }
  return word.value;
}

CROSSDOCK_SHARED void store_bytes(std::byte* to, uint64_t value, uint32_t bytes) {
  if (bytes >= sizeof value && is_aligned(to, sizeof value)) {
    reinterpret_cast<Word*>(to)->value = value;
    return;
  }
  CROSSDOCK_NO_UNROLL
  for (uint32_t i = 0; i < lesser(bytes, sizeof value); ++i) {
    to[i] = static_cast<std::byte>(value >> (8 * i));
  }
}

}  // namespace crossdock
