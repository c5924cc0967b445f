#pragma once

#include <bit>

#include "core/portable.h"

namespace crossdock {

// Divides numbers below 2^31 by multiplying. A GPU has no divider, and the instructions that stand in
// for one would crowd a kernel out of the instruction cache.
class Divisor {
 public:
  constexpr Divisor() = default;
  constexpr explicit Divisor(uint32_t value)
      : value_(value),
        shift_(std::bit_width(value - 1)),
        magic_(static_cast<uint32_t>((((uint64_t{1} << shift_) - value) << 32) / value) + 1) {}

  [[nodiscard]] constexpr uint32_t value() const { return value_; }

  template <class T>
  friend constexpr T operator/(T number, const Divisor& divisor) {
    static_assert(sizeof(T) == sizeof(uint32_t));
    const auto n = static_cast<uint32_t>(number);
    return static_cast<T>((static_cast<uint32_t>(uint64_t{n} * divisor.magic_ >> 32) + n) >> divisor.shift_);
  }

  template <class T>
  friend constexpr T operator%(T number, const Divisor& divisor) {
    return number - (number / divisor * static_cast<T>(divisor.value_));
  }

 private:
  uint32_t value_ = 1;
  uint32_t shift_ = 0;
  uint32_t magic_ = 1;
};

}  // namespace crossdock
