// Short messages travel in words that hold four bytes of data and a mark. A word needs no fence, and its
// reader clears it.
#pragma once

#include <array>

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

// Out of line, because every instruction that a short kernel skips is still one that it may have to fetch.
CROSSDOCK_SHARED_COLD inline uint64_t load_odd_bytes(const std::byte* from, uint32_t bytes) {
  uint64_t value = 0;
  CROSSDOCK_NO_UNROLL
  for (uint32_t i = 0; i < lesser(bytes, sizeof value); ++i) {
    value |= static_cast<uint64_t>(from[i]) << (8 * i);
  }
  return value;
}

CROSSDOCK_SHARED_COLD inline void store_odd_bytes(std::byte* to, uint64_t value, uint32_t bytes) {
  CROSSDOCK_NO_UNROLL
  for (uint32_t i = 0; i < lesser(bytes, sizeof value); ++i) {
    to[i] = static_cast<std::byte>(value >> (8 * i));
  }
}

// The first eight of `bytes` bytes, or all if there are fewer, at any address.
CROSSDOCK_SHARED uint64_t load_bytes(const std::byte* from, uint32_t bytes) {
  return bytes >= sizeof(Word) && is_aligned(from, sizeof(Word)) ? reinterpret_cast<const Word*>(from)->value
                                                                 : load_odd_bytes(from, bytes);
}

CROSSDOCK_SHARED void store_bytes(std::byte* to, uint64_t value, uint32_t bytes) {
  if (bytes >= sizeof value && is_aligned(to, sizeof value)) {
    reinterpret_cast<Word*>(to)->value = value;
  } else {
    store_odd_bytes(to, value, bytes);
  }
}

inline constexpr uint32_t kPacketData = 8;
inline constexpr uint32_t kPacketsInFlight = 4;  // loads that a lane issues before it uses the first
inline constexpr uint64_t kPacketMark = uint64_t{1} << 32;

// Which bytes one lane moves.
struct Sweep {
  uint32_t first;
  uint32_t step;
};

// Calls `use(offset, data)` for each eight bytes of a lane's.
template <class Use>
CROSSDOCK_SHARED void for_packet_data(const std::byte* from, uint32_t bytes, Sweep sweep, Use use) {
  CROSSDOCK_NO_UNROLL
  for (uint32_t first = sweep.first; first < bytes; first += kPacketsInFlight * sweep.step) {
    std::array<uint64_t, kPacketsInFlight> data;
    CROSSDOCK_UNROLL
    for (uint32_t i = 0; i < kPacketsInFlight; ++i) {
      const uint32_t at = first + (i * sweep.step);
      data[i] = at < bytes ? load_bytes(from + at, bytes - at) : 0;
    }
    CROSSDOCK_UNROLL
    for (uint32_t i = 0; i < kPacketsInFlight; ++i) {
      if (const uint32_t at = first + (i * sweep.step); at < bytes) {
        use(at, data[i]);
      }
    }
  }
}

CROSSDOCK_SHARED void put_packets(Packet* packets, const std::byte* from, uint32_t bytes, Sweep sweep) {
  for_packet_data(from, bytes, sweep, [&](uint32_t at, uint64_t data) {
    store_packet(packets[at / kPacketData],
                 {kPacketMark | (data % kPacketMark), kPacketMark | (data / kPacketMark)});
  });
}

// `await(take)` calls `take` until that returns true, or itself returns false, as this then does.
template <class Await>
CROSSDOCK_SHARED bool take_packets(std::byte* to, uint32_t bytes, Packet* packets, Sweep sweep, Await await) {
  CROSSDOCK_NO_UNROLL
  for (uint32_t first = sweep.first; first < bytes; first += kPacketsInFlight * sweep.step) {
    // All of the lane's next packets, or none.
    auto take = [&] {
      std::array<Packet, kPacketsInFlight> seen;
      uint64_t marks = kPacketMark;
      CROSSDOCK_UNROLL
      for (uint32_t i = 0; i < kPacketsInFlight; ++i) {
        const uint32_t at = first + (i * sweep.step);
        seen[i] = at < bytes ? load_packet(packets[at / kPacketData]) : Packet{kPacketMark, kPacketMark};
      }
      CROSSDOCK_UNROLL
      for (uint32_t i = 0; i < kPacketsInFlight; ++i) {
        marks &= seen[i].low & seen[i].high;
      }
      CROSSDOCK_UNROLL
      for (uint32_t i = 0; i < kPacketsInFlight; ++i) {
        if (const uint32_t at = first + (i * sweep.step); marks != 0 && at < bytes) {
          store_packet(packets[at / kPacketData], {});
          store_bytes(to + at, (seen[i].low % kPacketMark) | (seen[i].high * kPacketMark), bytes - at);
        }
      }
      return marks != 0;
    };
    if (!await(take)) {
      return false;
    }
  }
  return true;
}

}  // namespace crossdock
