#pragma once

#include <utility>

#include "algorithms/collective.h"
#include "algorithms/far_lanes.h"
#include "algorithms/pipeline.h"

namespace crossdock {

// broadcast across hosts. Chunks flow down a binary tree of hosts, so no NIC sends the message more than
// twice. One rank on each host, its head, passes them on from the slot that its neighbours pull from.
// Every rank's credit goes to the root, so a slot is free everywhere before it is written anywhere.
class FarBroadcast : public Collective, public Far {
 public:
  FarBroadcast(const Geometry& geometry, const Operation& operation) : root_(operation.received.only) {
    const Atlas& atlas = *geometry.atlas;
    root_host_ = atlas.host_of(root_);
    node_ = ((geometry.host - root_host_ + atlas.hosts()) % atlas.hosts()) + 1;
    // A child's head is the gateway of its parent's.
    sender_ = head_ = root_;
    for (int level = std::bit_width(static_cast<uint32_t>(node_)) - 2; level >= 0; --level) {
      sender_ = std::exchange(head_, atlas.gateway(head_, host_at(atlas, node_ >> level)));
    }

    const uint32_t slot = geometry.fit_slot(2 * geometry.ring.slot, 1);
    const uint64_t bytes = operation.received.first.bytes;
    piece_bytes_ = Cutter(geometry, slot, 1).piece(bytes);
    const uint64_t chunks = ceil_div(bytes, piece_bytes_);
    const Flight flight = geometry.flight(geometry.ring, slot, 1, chunks);
    relay_ = Relay({0, slot, flight.depth});
    pipeline_ = {chunks, flight.lag, {1, 1}};
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return pipeline_.tasks(); }

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    const Task task = pipeline_[ticket];
    const Piece piece = piece_of(ex.context.received.first, task.chunk, piece_bytes_);
    std::byte* slot = far_window(ex, head_, relay_.at(0, task.chunk));
    if (task.stage == 0) {
      if (ex.rank() != root_) {
        return true;
      }
      if (!relay_.await_room(ex, task.chunk)) {
        return false;
      }
      copy_in_steps(ex, slot, piece_of(ex.context.sent.first, task.chunk, piece_bytes_).data, piece.bytes,
                    {Place::kTensor, Place::kRing});
      return pass_on(ex, task.chunk, piece.bytes);
    }
    const Flags ready = relay_.flags(FlagRow::kRingReady, task.chunk);
    if (!ready.await_each(ex, 1, [&](int) { return Column{0, sender_}; }) ||
        (ex.rank() == head_ && head_ != root_ && !pass_on(ex, task.chunk, piece.bytes))) {
      return false;
    }
    copy_in_steps(ex, piece.data, slot, ex.rank() != root_ ? piece.bytes : 0, {Place::kRing, Place::kTensor});
    count_sent(ex, ex.rank() != head_ ? piece.bytes : 0);
    return relay_.release_host(ex, task.chunk, root_host_, pipeline_.chunks());
  }

 private:
  // Nodes count from 1 at the root's host, and node n has the children 2n and 2n + 1.
  [[nodiscard]] constexpr int host_at(const Atlas& atlas, int node) const {
    return Peers{root_host_, 0}.at(node - 1, atlas.hosts());
  }

  // To the children, and from the root to its own host too.
  template <class Executor>
  CROSSDOCK_SHARED bool pass_on(Executor& ex, uint32_t chunk, uint32_t bytes) const {
    Cargo cargo = Cargo::plain(bytes);
    cargo.from = cargo.to = in_half(ex, relay_.at(0, chunk));
    return raise_each(ex, node_ == 1 ? 3 : 2, [&](int i) {
      const int node = i < 2 ? (2 * node_) + i : node_;
      return node > atlas_of(ex).hosts() ||
             relay_.flags(FlagRow::kRingReady, chunk)
                 .raise(ex, Audience::whole(ex, host_at(atlas_of(ex), node)), 0, cargo);
    });
  }

  int root_;
  int root_host_;
  int node_;
  int head_;
  int sender_;  // whom this host hears from
  uint32_t piece_bytes_;
  Relay relay_;
  Pipeline<2> pipeline_;
};

}  // namespace crossdock
