// What the algorithms for collectives have in common.
#pragma once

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

template <class Executor>
CROSSDOCK_SHARED bool push(Executor& ex, const Inboxes& inboxes, uint32_t chunk, int reader,
                           Piece piece) {
  if (!inboxes.await_room(ex, chunk, {reader, 1})) {
    return false;
  }
  ex.copy(inboxes.slot(ex, reader, ex.rank(), chunk), piece.data, piece.bytes, Target::kWindow);
  inboxes.publish(ex, chunk, {reader, 1});
  count_sent(ex, piece.bytes);
  return true;
}

template <class Executor>
CROSSDOCK_SHARED bool pull(Executor& ex, const Ring& ring, uint32_t chunk, uint32_t chunks,
                           int writer, Piece piece) {
  if (!ring.await_chunk(ex, chunk, {writer, 1})) {
    return false;
  }
  ex.copy(piece.data, ring.slot(ex, writer, chunk), piece.bytes, Target::kResult);
  ring.release(ex, chunk, chunks, {writer, 1});
  return true;
}

// Makes the batch one row whose links are a chunk's inboxes in rank order, with `own` in place of
// this rank's, and waits for them.
template <class Executor>
CROSSDOCK_SHARED bool collect(Executor& ex, const Inboxes& inboxes, uint32_t chunk, std::byte* row,
                              std::byte* own) {
  Batch& batch = ex.batch();
  for_lanes(ex, ex.ranks(), [&](int peer) {
    batch.link[peer] = peer == ex.rank() ? own : inboxes.slot(ex, ex.rank(), peer, chunk);
  });
  if (ex.lane() == 0) {
    batch.row[0] = row;
    batch.count[0] = ex.ranks();
  }
  return inboxes.await_chunk(ex, chunk, ex.others());
}

}  // namespace crossdock
