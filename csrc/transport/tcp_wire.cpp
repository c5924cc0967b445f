#include "transport/tcp_wire.h"

#include <sys/socket.h>

#include <algorithm>

#include "core/error.h"

namespace crossdock {

TcpWire::TcpWire(Switchboard switchboard, int ranks, std::span<std::byte> window)
    : switchboard_(std::move(switchboard)), window_(window), outbound_(ranks), inbound_(ranks) {
  unflushed_.reserve(ranks);
  watch(switchboard_.descriptor(), EPOLLIN, Source::kSwitchboard);
}

void TcpWire::watch(int descriptor, uint32_t events, Source source, int peer) {
  poller_.watch(descriptor, events, (uint64_t{static_cast<uint32_t>(source)} << 32) | peer);
}

void TcpWire::also_watch(int descriptor) { watch(descriptor, EPOLLIN, Source::kOther); }

Rider TcpWire::admit(int peer, const Rider& /*rider*/, Descriptor socket) {
  watch(socket.get(), EPOLLIN, Source::kInbound, peer);
  inbound_[peer] = std::make_unique<Inbound>(Inbound{std::move(socket), {peer, window_}});
  return {};
}

void TcpWire::connected(int peer, const Rider& /*rider*/, Descriptor socket) {
  watch(socket.get(), EPOLLOUT | EPOLLRDHUP | EPOLLET, Source::kOutbound, peer);
  outbound_[peer]->socket = std::move(socket);
}

bool TcpWire::ready(int peer) {
  if (!outbound_[peer]) {
    outbound_[peer] = std::make_unique<Outbound>();
    switchboard_.dial(peer, introduce(peer));
  }
  const Outbound& link = *outbound_[peer];
  return link.socket && link.frame_count < Outbound::kFrames &&
         link.piece_count + Shipment::kMostPieces < Outbound::kPieces;
}

void TcpWire::queue(int peer, const Frame& frame, std::span<const iovec> body) {
  Outbound& link = *outbound_[peer];
  if (link.frame_count == 0) {
    unflushed_.push_back(peer);
  }
  Frame& kept = link.frames[link.frame_count++] = frame;
  link.pieces[link.piece_count++] = {&kept, sizeof kept};
  std::ranges::copy(body, link.pieces.begin() + link.piece_count);
  link.piece_count += body.size();
}

void TcpWire::post(int peer, const Shipment& shipment) {
  queue(peer, {Frame::Kind::kShipment, shipment.notice, shipment.bytes > 0 ? shipment.to : 0, shipment.bytes},
        shipment.pieces);
}

void TcpWire::say_last_words(const std::string& words) {
  if (last_words_) {
    return;
  }
  last_words_ = words.substr(0, kLongestLastWords);
  const iovec body{last_words_->data(), last_words_->size()};
  for (int peer = 0; peer < std::ssize(outbound_); ++peer) {
    if (outbound_[peer] && outbound_[peer]->socket) {
      queue(peer, {Frame::Kind::kLastWords, {}, 0, static_cast<uint32_t>(body.iov_len)}, {&body, 1});
    }
  }
}

bool TcpWire::flush(int peer, Receiver& receiver) {
  Outbound& link = *outbound_[peer];
  while (!link.closed && link.first_unsent < link.piece_count) {
    if (link.full) {
      return false;
    }
    const msghdr message{.msg_iov = &link.pieces[link.first_unsent],
                         .msg_iovlen = link.piece_count - link.first_unsent};
    const ssize_t sent = sendmsg(link.socket.get(), &message, MSG_NOSIGNAL);
    link.full = sent < 0 && errno == EAGAIN;
    link.closed = sent < 0 && errno != EAGAIN && errno != EINTR;
    size_t left = greater<ssize_t>(sent, 0);
    while (link.first_unsent < link.piece_count && left >= link.pieces[link.first_unsent].iov_len) {
      left -= link.pieces[link.first_unsent++].iov_len;
    }
    if (left > 0) {
      iovec& piece = link.pieces[link.first_unsent];
      piece = {static_cast<std::byte*>(piece.iov_base) + left, piece.iov_len - left};
    }
  }
  if (link.closed && !std::exchange(link.mourned, true)) {
    receiver.lose(peer);
  }
  link.frame_count = link.piece_count = link.first_unsent = 0;
  return true;
}

void TcpWire::receive(int peer, Receiver& receiver) {
  Inbound& link = *inbound_[peer];
  const auto space = link.reader.space();
  const ssize_t bytes = readv(link.socket.get(), space.data(), space.size());
  if (bytes < 0 && (errno == EAGAIN || errno == EINTR)) {
    return;
  }
  auto close = [&] {
    poller_.forget(link.socket.get());
    inbound_[peer].reset();
  };
  if (bytes <= 0) {
    close();
    receiver.lose(peer);
    return;
  }
  try {
    link.reader.took(bytes, receiver);
  } catch (const LinkError&) {
    close();
    throw;
  }
}

bool TcpWire::progress(Receiver& receiver, bool woken) {
  if (woken) {
    poller_.poll([&](uint64_t label, uint32_t events) {
      const auto source = static_cast<Source>(label >> 32);
      const auto peer = static_cast<int>(label & UINT32_MAX);
      if (source == Source::kSwitchboard) {
        switchboard_.progress(*this);
      } else if (source == Source::kInbound) {
        receive(peer, receiver);
      } else if (source == Source::kOutbound) {
        outbound_[peer]->full = false;
        // Not yet a loss: the peer may have had all that it needs.
        outbound_[peer]->closed |= (events & (EPOLLRDHUP | EPOLLERR | EPOLLHUP)) != 0;
      }
    });
  }
  return std::erase_if(unflushed_, [&](int peer) { return flush(peer, receiver); }) > 0;
}

}  // namespace crossdock
