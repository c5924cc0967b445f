#pragma once

#include "algorithms/direct.h"
#include "algorithms/pipeline.h"

namespace crossdock {

// Collectives in which each pair of ranks has its own message: all_to_all, gather and scatter, and,
// with a reduction at the receiver, reduce_scatter and reduce. Messages are pushed through inboxes.
class Exchange : public Collective {
 public:
  // Messages of up to `direct_limit` bytes go the direct way. The choice is per pair, because only
  // the two ranks of a pair know its length.
  Exchange(const Geometry& geometry, const Operation& operation, Reduction reduction, uint32_t direct_limit)
      : direct_(geometry.with_direct_executors(geometry.executors), operation, {}, direct_limit),
        direct_limit_(direct_limit),
        reduction_(reduction) {
    const uint32_t ranks = geometry.ranks();
    const uint32_t slot = geometry.fit_slot(geometry.inboxes.slot, ranks);
    cutter_ = Cutter(geometry, slot, operation.signature.kind == Kind::kReduce ? 1 : ranks - 1);
    uint64_t chunks = 0;
    for (int peer = 0; peer < geometry.ranks(); ++peer) {
      chunks = greater(chunks, greater(pieces(operation.sent[peer]), pieces(operation.received[peer])));
    }
    const Flight flight = geometry.flight(geometry.inboxes, slot, ranks, chunks);
    inboxes_ = {geometry.layout.payload(), slot, flight.depth};
    // Where no slot needs a credit, nobody need know when a chunk's last strip has been reduced.
    const bool spreads = !reduction.is_copy() && chunks > 0 && chunks <= flight.depth;
    const uint64_t result_bytes = longest(operation.received, geometry.ranks());
    const uint32_t piece = result_bytes > 0 ? cutter_.piece(result_bytes) : 0;
    const auto most_strips = static_cast<uint32_t>(spreads ? greater(geometry.executors / chunks, 1) : 1);
    strip_bytes_ =
        round_up(greater(ceil_div(piece, most_strips), geometry.smallest_piece / 2), Layout::kLine);
    auto tasks_for = [&](const Spans& spans, uint32_t most) {
      return longest(spans, geometry.ranks()) == 0 ? 0 : (spans.only == Spans::kEveryone ? most : 1);
    };
    const uint32_t takers =
        reduction.is_copy() ? tasks_for(operation.received, ranks) : ceil_div(piece, strip_bytes_);
    pipeline_ = {chunks, flight.lag, {tasks_for(operation.sent, ranks - 1), takers}};
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return direct_.tasks() + pipeline_.tasks(); }

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    if (ticket < direct_.tasks()) {
      return direct_.run</*kMayReduce=*/false>(ex, ticket);
    }
    const Task task = pipeline_[ticket - direct_.tasks()];
    const bool sends = task.stage == 0;
    const Spans& spans = sends ? ex.context.sent : ex.context.received;
    const int index = sends || reduction_.is_copy() ? task.index : 0;
    const int peer = spans.only != Spans::kEveryone
                         ? spans.only
                         : (sends ? ex.others() : ex.everyone()).at(index, ex.ranks());
    const Span span = spans[peer];
    const uint32_t piece_bytes = cutter_.piece(span.bytes);
    const Piece piece = piece_of(span, task.chunk, piece_bytes);
    if (span.bytes <= direct_limit_ || piece.bytes == 0 || (sends && peer == ex.rank())) {
      return true;
    }
    const bool reused = uint64_t{inboxes_.next_in_slot(task.chunk)} * piece_bytes < span.bytes;
    Transfer transfer{
        .turn = sends ? inboxes_.write(task.chunk, {peer, 1}) : inboxes_.read(task.chunk, {peer, 1}, reused),
        .place = Place::kInbox,
        .slot = nullptr,
        .piece = piece};
    transfer.slot = inboxes_.slot(ex, sends ? peer : ex.rank(), sends ? ex.rank() : peer, transfer.turn);
    if (peer == ex.rank()) {
      // The caller has checked that it sends itself as much as it receives.
      std::byte* own = piece_of(ex.context.sent[peer], task.chunk, piece_bytes).data;
      if (!reduction_.is_copy()) {
        return reduce(ex, inboxes_.read(task.chunk, ex.others(), reused), own, piece, task.index);
      }
      transfer = Transfer::own(own, piece);
    }
    return transfer.run(ex);
  }

 private:
  [[nodiscard]] constexpr uint64_t pieces(Span span) const {
    return span.bytes <= direct_limit_ ? 0 : cutter_.pieces(span.bytes);
  }

  template <class Executor>
  CROSSDOCK_SHARED bool reduce(Executor& ex, const Turn& turn, std::byte* own, Piece whole, int strip) const {
    const Piece piece = piece_of({whole.data, whole.bytes}, strip, strip_bytes_);
    const auto skipped = static_cast<uint32_t>(piece.data - whole.data);
    list_inboxes(ex, inboxes_, turn, piece.data, own + skipped, skipped);
    if (!turn.begin(ex)) {
      return false;
    }
    const bool aligned = is_aligned(own, kVectorBytes) && is_aligned(piece.data, kVectorBytes);
    ex.reduce(one_row(ex, piece.bytes, aligned), reduction_, {Place::kInbox, Place::kTensor, ex.rank()},
              nullptr);
    turn.end(ex);
    return true;
  }

  Direct direct_;
  uint32_t direct_limit_;
  uint32_t strip_bytes_;
  Reduction reduction_;
  Inboxes inboxes_{};
  Cutter cutter_{};
  Pipeline<2> pipeline_;
};

}  // namespace crossdock
