// The few bytes that may travel with each row, such as the scales of an FP8 row, and how rows get theirs.
#pragma once

#include <bit>

#include "core/divisor.h"
#include "core/signature.h"

namespace crossdock {

enum class ScaleFormat : uint8_t {
  kGiven,       // the rows and their scales pass through as bytes
  kFloat32,     // the block's largest size over 448
  kPowerOfTwo,  // that, rounded up, as a float32
  kExponent,    // the same in one byte: UE8M0
};

// Channels that share a scale.
inline constexpr uint32_t kBlockChannels = 128;

struct Quantizer {
  ScaleFormat format = ScaleFormat::kGiven;
  DType dtype = DType::kOther;  // of the input

  [[nodiscard]] constexpr bool is_on() const { return format != ScaleFormat::kGiven; }
  [[nodiscard]] constexpr uint32_t input_bytes() const { return dtype == DType::kFloat32 ? 4 : 2; }
  [[nodiscard]] constexpr uint32_t scale_bytes() const { return format == ScaleFormat::kExponent ? 1 : 4; }
};

class BlockScale {
 public:
  // `largest`: the bits of the block's largest size, as a float32. Compared so, NaN is larger than any.
  CROSSDOCK_SHARED BlockScale(uint32_t largest, ScaleFormat format) : format_(format) {
    constexpr float kLargestE4M3 = 448;
    constexpr uint32_t kSmallest = (127 - 100) << kFractionBits;  // keeps the scale and its inverse normal
    const auto size = std::bit_cast<float>(greater(largest, kSmallest));
    bits_ = std::bit_cast<uint32_t>(size / kLargestE4M3);
    if (format == ScaleFormat::kFloat32) {
      inverse = kLargestE4M3 / size;
    } else {
      const uint32_t exponent = lesser(ceil_div(bits_ & INT32_MAX, 1U << kFractionBits), 253);
      bits_ = exponent << kFractionBits;
      inverse = std::bit_cast<float>((254 - exponent) << kFractionBits);
    }
  }

  CROSSDOCK_SHARED void store(std::byte* scales, uint32_t block) const {
    if (format_ == ScaleFormat::kExponent) {
      scales[block] = static_cast<std::byte>(bits_ >> kFractionBits);
    } else {
      reinterpret_cast<uint32_t*>(scales)[block] = bits_;
    }
  }

  float inverse;

 private:
  static constexpr int kFractionBits = 23;

  uint32_t bits_;
  ScaleFormat format_;
};

struct Scales {
  static constexpr uint32_t kWord = 4;
  // For each 128 bytes of a row. The least slot has room for that.
  static constexpr uint32_t kMostPerLine = 2048;

  uint32_t bytes = 0;     // of each row
  uint32_t per_line = 0;  // how many travel with each 128 bytes of a row that is cut into pieces
  Quantizer quantizer;
  bool by_slot = false;  // a token has a word for each top-k slot, and a row keeps only that of its own
  const std::byte* of_tokens = nullptr;  // [tokens][bytes], unless the quantizer makes them

  // Rows come in groups, and each word of a row's scales may lie apart from the last.
  std::byte* of_rows = nullptr;
  uint64_t all_bytes = 0;
  Divisor group_rows{INT32_MAX};
  uint64_t group_pitch = 0;
  uint64_t row_pitch = 0;
  uint64_t word_pitch = kWord;

  [[nodiscard]] CROSSDOCK_SHARED std::byte* at(int row, uint32_t byte) const {
    return of_rows + ((row / group_rows) * group_pitch) + ((row % group_rows) * row_pitch) +
           ((byte / kWord) * word_pitch) + (byte % kWord);
  }

  // Calls `use` with the widest type that they can move as.
  template <class Use>
  CROSSDOCK_SHARED void with_unit(Use use) const {
    if ((bytes | per_line) % kWord == 0 && is_aligned(of_tokens, kWord)) {
      use(uint32_t{});
    } else {
      use(uint8_t{});
    }
  }
};

}  // namespace crossdock
