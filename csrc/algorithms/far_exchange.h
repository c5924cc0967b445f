#pragma once

#include "algorithms/collective.h"
#include "algorithms/far_lanes.h"
#include "algorithms/pipeline.h"

namespace crossdock {

// all_to_all, gather and scatter across hosts. No byte is needed twice, so each message goes straight to
// its reader's inbox.
class FarExchange : public Collective, public Far {
 public:
  FarExchange(const Geometry& geometry, const Operation& operation) {
    const uint32_t ranks = geometry.ranks();
    const uint32_t slot = geometry.fit_slot(geometry.inboxes.slot, 2 * ranks);
    cutter_ = Cutter(geometry, slot, ranks);
    uint64_t chunks = 0;
    for (int peer = 0; peer < geometry.ranks(); ++peer) {
      chunks = std::max({chunks, cutter_.pieces(operation.sent[peer].bytes),
                         cutter_.pieces(operation.received[peer].bytes)});
    }
    const Flight flight = geometry.flight(geometry.inboxes, slot, 2 * ranks, chunks);
    inboxes_ = {0, slot, flight.depth};
    outboxes_ = inboxes_.after(geometry.ranks());
    pipeline_ = {chunks, flight.lag, {ranks, ranks}};
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return pipeline_.tasks(); }

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    const Task task = pipeline_[ticket];
    const bool sends = task.stage == 0;
    // Read in the order in which peers send.
    const int peer = ex.others().at(sends ? task.index : ex.ranks() - 1 - task.index, ex.ranks());
    const Span span = (sends ? ex.context.sent : ex.context.received)[peer];
    const uint32_t piece_bytes = cutter_.piece(span.bytes);
    const Piece piece = piece_of(span, task.chunk, piece_bytes);
    if (piece.bytes == 0) {
      return true;
    }
    if (peer == ex.rank()) {
      std::byte* own = piece_of(ex.context.sent[peer], task.chunk, piece_bytes).data;
      copy_in_steps(ex, piece.data, own, own != piece.data ? piece.bytes : 0,
                    {Place::kTensor, Place::kTensor});
      return true;
    }
    return sends ? send(ex, peer, task.chunk, piece)
                 : receive(ex, peer, task.chunk, piece,
                           uint64_t{inboxes_.next_in_slot(task.chunk)} * piece_bytes < span.bytes);
  }

 private:
  template <class Executor>
  CROSSDOCK_SHARED bool send(Executor& ex, int peer, uint32_t chunk, Piece piece) const {
    const Outlet outlet{.reader = peer,
                        .ready = inboxes_.flags(FlagRow::kInboxReady, chunk),
                        .ready_column = ex.rank(),
                        .credit_row = FlagRow::kInboxCredit,
                        .credit_column = peer,
                        .outbox = outboxes_.at(peer, chunk),
                        .inbox = inboxes_.at(ex.rank(), chunk)};
    if (!outlet.open(ex)) {
      return false;
    }
    copy_in_steps(ex, outlet.slot(ex), piece.data, piece.bytes, {Place::kTensor, Place::kRing});
    return outlet.close(ex, Cargo::plain(piece.bytes));
  }

  template <class Executor>
  CROSSDOCK_SHARED bool receive(Executor& ex, int peer, uint32_t chunk, Piece piece, bool reused) const {
    if (!inboxes_.flags(FlagRow::kInboxReady, chunk).await_each(ex, 1, [&](int) {
          return Column{peer, peer};
        })) {
      return false;
    }
    copy_in_steps(ex, piece.data, far_window(ex, ex.rank(), inboxes_.at(peer, chunk)), piece.bytes,
                  {Place::kInbox, Place::kTensor});
    return raise_each(ex, reused ? 1 : 0, [&](int) {
      return inboxes_.flags(FlagRow::kInboxCredit, chunk).raise(ex, Audience::one(ex, peer), ex.rank());
    });
  }

  Cutter cutter_{};
  Slots inboxes_;
  Slots outboxes_;
  Pipeline<2> pipeline_;
};

}  // namespace crossdock
