// What the algorithms for collectives have in common.
#pragma once

#include "algorithms/geometry.h"
#include "algorithms/lanes.h"

namespace crossdock {

struct Collective {
  template <class Visit>
  CROSSDOCK_SHARED static void for_each_result(const Context& context, Visit visit) {
    const Spans& spans = context.received;
    if (spans.table == nullptr && spans.stride == 0 && spans.only == Spans::kEveryone) {
      return visit(spans.first);
    }
    for (int peer = 0; peer < context.layout.ranks(); ++peer) {
      // A broadcast's source, or this rank's part of an in-place gather, is only read.
      if (peer != context.rank || spans[peer].data != context.sent[peer].data) {
        visit(spans[peer]);
      }
    }
  }
};

inline uint64_t longest(const Spans& spans, int ranks) {
  uint64_t bytes = spans.first.bytes;
  for (int peer = 0; spans.table != nullptr && peer < ranks; ++peer) {
    bytes = greater(bytes, spans[peer].bytes);
  }
  return bytes;
}

// Piece number `index` of a span. It is empty past the end.
struct Piece {
  std::byte* data;
  uint32_t bytes;
};

CROSSDOCK_SHARED Piece piece_of(Span span, uint64_t index, uint32_t piece_bytes) {
  const uint64_t begin = lesser(index * piece_bytes, span.bytes);
  return {span.data + begin, clipped(begin, piece_bytes, span.bytes)};
}

// A piece on its way into a slot, or out of one.
struct Transfer {
  Turn turn;
  Place place;
  std::byte* slot;
  Piece piece;

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex) const {
    if (!turn.begin(ex)) {
      return false;
    }
    ex.copy(turn.writes ? slot : piece.data, turn.writes ? piece.data : slot, piece.bytes,
            turn.writes ? Flow{Place::kTensor, place} : Flow{place, Place::kTensor});
    turn.end(ex);
    count_sent(ex, turn.writes ? uint64_t{piece.bytes} * turn.peers.count : 0);
    return true;
  }

  // A rank's message to itself skips the window.
  CROSSDOCK_SHARED static Transfer own(std::byte* from, Piece to) {
    return {Turn{}, Place::kTensor, from, {to.data, to.data != from ? to.bytes : 0}};
  }
};

// Makes the batch one row whose links are the turn's inboxes in rank order, with `own` in place of
// this rank's, and all but the first `skipped` bytes of the others.
template <class Executor>
CROSSDOCK_SHARED void list_inboxes(Executor& ex, const Inboxes& inboxes, const Turn& turn, std::byte* row,
                                   std::byte* own, uint32_t skipped = 0) {
  Batch& batch = ex.batch();
  for_lanes(ex, ex.ranks(), [&](int peer) {
    batch.link[peer] = peer == ex.rank() ? own : inboxes.slot(ex, ex.rank(), peer, turn) + skipped;
  });
  if (ex.lane() == 0) {
    batch.row[0] = row;
    batch.count[0] = ex.ranks();
  }
}

// The shape of that batch.
CROSSDOCK_SHARED Shape one_row(const ExecutorBase& ex, uint32_t bytes, bool aligned) {
  return {1, ex.ranks(), bytes, aligned && bytes % kVectorBytes == 0};
}

}  // namespace crossdock
