// The format of a TCP link after its greeting: frames, each followed by its body.
#pragma once

#include <cstring>

#include "transport/wire.h"

namespace crossdock {

struct Frame {
  enum class Kind : uint64_t { kShipment = 1, kLastWords };

  Kind kind;
  Notice notice;
  uint32_t to;
  uint32_t bytes;
};

inline constexpr uint32_t kLongestLastWords = 16 * kKiB;

// Takes a stream in any portions, and puts each shipment's body straight into the window.
class FrameReader {
 public:
  FrameReader(int peer, std::span<std::byte> window) : peer_(peer), window_(window) {}

  // Where the stream's next bytes go.
  std::array<iovec, 2> space() {
    return {{{body_.data(), body_.size()}, {buffer_.data() + buffered_, buffer_.size() - buffered_}}};
  }

  // `bytes` of that space have been filled. Throws LinkError for a frame that does not fit.
  void took(size_t bytes, Wire::Receiver& receiver);

 private:
  void begin_frame();
  void advance(size_t bytes, Wire::Receiver& receiver);

  int peer_;
  std::span<std::byte> window_;
  Frame frame_{};
  std::span<std::byte> body_;  // what is still to come of it
  std::string words_;
  // Short frames come many to a read.
  std::array<std::byte, 4 * kKiB> buffer_{};
  size_t buffered_ = 0;
};

}  // namespace crossdock
