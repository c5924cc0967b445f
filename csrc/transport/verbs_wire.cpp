#include "transport/verbs_wire.h"

#include <arpa/inet.h>
#include <fcntl.h>

#include <algorithm>

#include "core/error.h"

namespace crossdock {
namespace {

// Per peer. It covers 50 GB/s for 40 microseconds; with no cap, many senders can collapse a receiver.
constexpr uint64_t kMostBytesInFlight = 2 * kMiB;
constexpr uint32_t kRequestsPerSignal = 16;
constexpr uint32_t kRequestsPerShipment = Shipment::kMostPieces + 1;
// More than a link can have outstanding, given the two rules for signalling.
constexpr int kSignalsPerLink = 16;

template <class Purpose>
uint64_t label(Purpose purpose, int peer, uint32_t count = 0) {
  return (uint64_t{static_cast<uint16_t>(purpose)} << 48) | (static_cast<uint64_t>(peer) << 32) | count;
}

template <class T>
Rider to_rider(const T& value) {
  static_assert(sizeof value <= sizeof(Rider));
  Rider rider{};
  std::memcpy(rider.data(), &value, sizeof value);
  return rider;
}

template <class T>
T from_rider(const Rider& rider) {
  T value;
  std::memcpy(&value, rider.data(), sizeof value);
  return value;
}

uint64_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

ibv_send_wr remote_request(ibv_wr_opcode opcode, std::span<ibv_sge> pieces, uint64_t address, uint32_t key) {
  ibv_send_wr request{};
  request.opcode = opcode;
  request.sg_list = pieces.data();
  request.num_sge = static_cast<int>(pieces.size());
  request.wr.rdma.remote_addr = address;
  request.wr.rdma.rkey = key;
  return request;
}

}  // namespace

VerbsWire::VerbsWire(Switchboard switchboard, int ranks, std::shared_ptr<VerbsNic> nic, const Region& region)
    : TcpWire(std::move(switchboard), ranks, {}),
      nic_(std::move(nic)),
      // A completion queue that overruns is dead, so it holds all that every link could bring, and where
      // the device allows, also the unsignalled requests of links that fail.
      receives_(std::clamp<int>(((nic_->limits().max_cqe - 1) / ranks) - kSignalsPerLink, 1, kMostReceives)),
      window_(nic_->register_memory(
          region.bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_RELAXED_ORDERING,
          region.dma_buf)),
      channel_(own(verbs().ibv_create_comp_channel(nic_->context()), verbs().ibv_destroy_comp_channel,
                   "ibv_create_comp_channel")),
      completions_(own(
          verbs().ibv_create_cq(nic_->context(),
                                lesser<int>(nic_->limits().max_cqe, (ranks * (receives_ + kSendDepth)) + 1),
                                nullptr, channel_.get(), 0),
          verbs().ibv_destroy_cq, "ibv_create_cq")),
      window_address_(address_of(region.bytes.data())),
      senders_(ranks),
      listeners_(ranks) {
  undelivered_.reserve(ranks);
  checked(fcntl(channel_->fd, F_SETFL, O_NONBLOCK), "fcntl");
  also_watch(channel_->fd);
  if (region.needs_flush) {
    flusher_ = std::make_unique<Flusher>();
    // With relaxed ordering the read could pass the writes.
    flusher_->source = nic_->register_memory(region.bytes, IBV_ACCESS_REMOTE_READ, region.dma_buf);
    flusher_->registration = nic_->register_memory({&flusher_->landing, 1}, IBV_ACCESS_LOCAL_WRITE);
    ibv_qp_cap capacity{1, 1, 1, 1, 0};
    flusher_->pair = nic_->make_queue_pair(completions_.get(), capacity);
    nic_->connect(*flusher_->pair, nic_->address_of(*flusher_->pair));
  }
}

Rider VerbsWire::introduce(int peer) {
  ibv_qp_cap capacity{kSendDepth, 1, lesser<uint32_t>(nic_->limits().max_sge, Shipment::kMostPieces), 1,
                      sizeof(Notice)};
  auto pair = nic_->make_queue_pair(completions_.get(), capacity);
  const Introduction mine{.pair = nic_->address_of(*pair)};
  senders_[peer] = std::make_unique<Sender>(Sender{std::move(pair), capacity});
  return to_rider(mine);
}

Rider VerbsWire::admit(int peer, const Rider& rider, Descriptor socket) {
  Listener& link = *(listeners_[peer] = std::make_unique<Listener>());
  link.registration = nic_->register_memory(std::as_writable_bytes(std::span(link.ring)),
                                            IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  ibv_qp_cap capacity{1, receives_, 1, 1, 0};
  link.pair = nic_->make_queue_pair(completions_.get(), capacity);
  post_receives(peer, receives_);
  nic_->connect(*link.pair, from_rider<Introduction>(rider).pair);
  TcpWire::admit(peer, rider, std::move(socket));
  return to_rider(Introduction{nic_->address_of(*link.pair), window_address_, address_of(link.ring.data()),
                               window_->rkey, link.registration->rkey});
}

void VerbsWire::connected(int peer, const Rider& rider, Descriptor socket) {
  Sender& link = *senders_[peer];
  link.peer = from_rider<Introduction>(rider);
  nic_->connect(*link.pair, link.peer.pair);
  TcpWire::connected(peer, rider, std::move(socket));
}

bool VerbsWire::ready(int peer) {
  if (!TcpWire::ready(peer)) {
    return false;
  }
  const Sender& link = *senders_[peer];
  // One more request is kept for settled().
  return has_closed(peer) || (link.posted - link.completed + kRequestsPerShipment < kSendDepth &&
                              link.bytes - link.bytes_completed < kMostBytesInFlight);
}

void VerbsWire::post(int peer, const Shipment& shipment) {
  if (has_closed(peer)) {
    // Which reports the loss.
    TcpWire::post(peer, {});
    return;
  }
  Sender& link = *senders_[peer];
  std::array<ibv_sge, kRequestsPerShipment> pieces;
  std::array<ibv_send_wr, kRequestsPerShipment> requests;
  size_t count = 0;
  uint64_t to = link.peer.window + shipment.to;
  for (size_t i = 0; i < shipment.pieces.size(); ++i) {
    const iovec& piece = shipment.pieces[i];
    pieces[i] = {address_of(piece.iov_base), static_cast<uint32_t>(piece.iov_len), window_->lkey};
    if (i % link.capacity.max_send_sge == 0) {
      requests[count++] = remote_request(IBV_WR_RDMA_WRITE, {&pieces[i], 0}, to, link.peer.window_key);
    }
    ++requests[count - 1].num_sge;
    to += piece.iov_len;
  }
  pieces.back() = {address_of(&shipment.notice), sizeof(Notice), 0};
  ibv_send_wr& notice = requests[count++] = remote_request(
      IBV_WR_RDMA_WRITE_WITH_IMM, {&pieces.back(), 1},
      link.peer.ring + (link.notices % std::tuple_size_v<Ring> * sizeof(Notice)), link.peer.ring_key);
  notice.send_flags = IBV_SEND_INLINE;
  notice.imm_data = htonl(link.notices++);
  link.bytes += shipment.bytes;
  submit(peer, {requests.data(), count},
         link.posted + count - link.signalled >= kRequestsPerSignal ||
             link.bytes - link.bytes_signalled >= kMostBytesInFlight / 4);
}

// A completion vouches for all earlier requests of its queue pair.
void VerbsWire::submit(int peer, std::span<ibv_send_wr> requests, bool signal) {
  Sender& link = *senders_[peer];
  for (size_t i = 0; i < requests.size(); ++i) {
    requests[i].wr_id = label(Purpose::kSend, peer, ++link.posted);
    requests[i].next = i + 1 < requests.size() ? &requests[i + 1] : nullptr;
  }
  if (signal) {
    requests.back().send_flags |= IBV_SEND_SIGNALED;
    link.signalled = link.posted;
    link.bytes_signalled = link.bytes_after[link.posted % kSendDepth] = link.bytes;
  }
  ibv_send_wr* refused = nullptr;
  check_verbs(ibv_post_send(link.pair.get(), requests.data(), &refused), "ibv_post_send");
}

bool VerbsWire::settled(bool hurry) {
  bool settled = flushed();
  for (int peer = 0; peer < std::ssize(senders_); ++peer) {
    Sender* link = senders_[peer].get();
    if (link == nullptr || has_closed(peer) || link->completed == link->posted) {
      continue;
    }
    if (!hurry) {
      return false;
    }
    settled = false;
    if (link->signalled != link->posted) {
      ibv_send_wr empty = remote_request(IBV_WR_RDMA_WRITE, {}, link->peer.ring, link->peer.ring_key);
      submit(peer, {&empty, 1}, /*signal=*/true);
    }
  }
  return settled;
}

void VerbsWire::post_receives(int peer, uint32_t count) {
  std::array<ibv_recv_wr, kMostReceives> requests;
  for (uint32_t i = 0; i < count; ++i) {
    requests[i] = {label(Purpose::kReceive, peer), i + 1 < count ? &requests[i + 1] : nullptr, nullptr, 0};
  }
  ibv_recv_wr* refused = nullptr;
  check_verbs(count > 0 ? ibv_post_recv(listeners_[peer]->pair.get(), requests.data(), &refused) : 0,
              "ibv_post_recv");
}

void VerbsWire::prepare_to_sleep() {
  check_verbs(ibv_req_notify_cq(completions_.get(), 0), "ibv_req_notify_cq");
}

bool VerbsWire::progress(Receiver& receiver, bool woken) {
  ibv_cq* notified = nullptr;
  void* ignored = nullptr;
  while (woken && verbs().ibv_get_cq_event(channel_.get(), &notified, &ignored) == 0) {
    verbs().ibv_ack_cq_events(notified, 1);
  }
  std::array<ibv_wc, 64> completions;
  const int count = ibv_poll_cq(completions_.get(), completions.size(), completions.data());
  check_verbs(count < 0 ? EIO : 0, "ibv_poll_cq");
  // Last words first: they explain the errors that follow a peer's end.
  const bool moved = TcpWire::progress(receiver, woken);
  for (int i = 0; i < count; ++i) {
    complete(completions[i], receiver);
  }
  if (!undelivered_.empty() && !(flusher_ && flusher_->under_way)) {
    for (const int peer : undelivered_) {
      listeners_[peer]->covered = listeners_[peer]->arrived;
    }
    flusher_ ? start_flush() : deliver_covered(receiver);
  }
  return moved || count > 0;
}

void VerbsWire::complete(const ibv_wc& completion, Receiver& receiver) {
  // Only the label and the status of a failed completion mean anything.
  const auto purpose = static_cast<Purpose>(completion.wr_id >> 48);
  const int peer = static_cast<uint16_t>(completion.wr_id >> 32);
  if (completion.status != IBV_WC_SUCCESS) {
    // A peer that has left had all that it needed, or its TCP link reports the loss.
    if (purpose == Purpose::kSend && has_closed(peer)) {
      return;
    }
    throw LinkError(purpose == Purpose::kFlush ? -1 : peer,
                    text("failed on RDMA (", verbs().ibv_wc_status_str(completion.status), ")"));
  }
  if (purpose == Purpose::kSend) {
    Sender& link = *senders_[peer];
    link.completed = static_cast<uint32_t>(completion.wr_id);
    link.bytes_completed = link.bytes_after[link.completed % kSendDepth];
  } else if (purpose == Purpose::kReceive) {
    Listener& link = *listeners_[peer];
    if (completion.opcode != IBV_WC_RECV_RDMA_WITH_IMM || ntohl(completion.imm_data) != link.arrived) {
      throw LinkError(peer, "carried a notice out of turn");
    }
    if (link.arrived++ == link.delivered) {
      undelivered_.push_back(peer);
    }
  } else {
    flusher_->under_way = false;
    deliver_covered(receiver);
  }
}

void VerbsWire::start_flush() {
  ibv_sge landing{address_of(&flusher_->landing), 1, flusher_->registration->lkey};
  ibv_send_wr read = remote_request(IBV_WR_RDMA_READ, {&landing, 1}, window_address_, flusher_->source->rkey);
  read.wr_id = label(Purpose::kFlush, 0);
  read.send_flags = IBV_SEND_SIGNALED;
  ibv_send_wr* refused = nullptr;
  check_verbs(ibv_post_send(flusher_->pair.get(), &read, &refused), "ibv_post_send");
  flusher_->under_way = true;
}

// A receive is posted again only once its notice has been read, which keeps the ring from overrunning.
void VerbsWire::deliver_covered(Receiver& receiver) {
  std::erase_if(undelivered_, [&](int peer) {
    Listener& link = *listeners_[peer];
    const uint32_t count = link.covered - link.delivered;
    while (link.delivered != link.covered) {
      const Notice notice = link.ring[link.delivered++ % link.ring.size()];
      receiver.deliver(peer, notice);
    }
    post_receives(peer, count);
    return link.delivered == link.arrived;
  });
}

}  // namespace crossdock
