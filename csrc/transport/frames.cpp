#include "transport/frames.h"

#include <algorithm>

namespace crossdock {

void FrameReader::took(size_t bytes, Wire::Receiver& receiver) {
  const size_t direct = lesser(bytes, body_.size());
  if (direct > 0) {
    advance(direct, receiver);
  }
  std::span<const std::byte> rest(buffer_.data(), buffered_ + bytes - direct);
  while (rest.size() >= sizeof frame_) {
    std::memcpy(&frame_, rest.data(), sizeof frame_);
    rest = rest.subspan(sizeof frame_);
    begin_frame();
    const size_t here = lesser(rest.size(), body_.size());
    std::copy_n(rest.begin(), here, body_.begin());
    rest = rest.subspan(here);
    advance(here, receiver);
  }
  std::memmove(buffer_.data(), rest.data(), rest.size());
  buffered_ = rest.size();
}

void FrameReader::begin_frame() {
  if (frame_.kind == Frame::Kind::kShipment && frame_.bytes <= kLongestCargo &&
      uint64_t{frame_.to} + frame_.bytes <= window_.size()) {
    body_ = window_.subspan(frame_.to, frame_.bytes);
  } else if (frame_.kind == Frame::Kind::kLastWords && frame_.bytes <= kLongestLastWords) {
    words_.resize(frame_.bytes);
    body_ = std::as_writable_bytes(std::span(words_));
  } else {
    throw LinkError(peer_, "carried a frame that does not fit the window");
  }
}

void FrameReader::advance(size_t bytes, Wire::Receiver& receiver) {
  body_ = body_.subspan(bytes);
  if (!body_.empty()) {
    return;
  }
  if (frame_.kind == Frame::Kind::kShipment) {
    receiver.deliver(peer_, frame_.notice);
  } else {
    receiver.hear(peer_, words_);
  }
}

}  // namespace crossdock
