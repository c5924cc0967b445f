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
  Exchange(const Geometry& geometry, const Operation& operation, Reduction reduction,
           uint32_t direct_limit)
      : direct_(operation, geometry.ranks(), {}, direct_limit, geometry.executors),
        direct_limit_(direct_limit),
        reduction_(reduction) {
    const uint32_t ranks = geometry.ranks();
    const uint32_t slot = geometry.fit_slot(geometry.slot_bytes, ranks);
    inboxes_ = {{geometry.layout.payload(), slot, geometry.depth(geometry.inbox_bytes, slot, ranks)}};
    cutter_ = Cutter(geometry, slot, ranks - 1);
    uint64_t chunks = 0;
    for (int peer = 0; peer < geometry.ranks(); ++peer) {
      chunks = greater(chunks, greater(pieces(operation.sent[peer]), pieces(operation.received[peer])));
    }
    pipeline_ = {geometry, chunks, inboxes_.depth, {ranks - 1, reduction.is_copy() ? ranks : 1}};
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return direct_.tasks() + pipeline_.tasks(); }

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    if (ticket < direct_.tasks()) {
      return direct_.run</*kMayReduce=*/false>(ex, ticket);
    }
    const Task task = pipeline_[ticket - direct_.tasks()];
    if (task.stage == 0) {
      const int reader = ex.others().at(task.index, ex.ranks());
      const Piece piece = piece_at(ex.context.sent[reader], task.chunk);
      return piece.bytes == 0 || push(ex, inboxes_, task.chunk, reader, piece);
    }
    const int writer = ex.everyone().at(task.index, ex.ranks());
    const Span span = ex.context.received[writer];
    const Piece piece = piece_at(span, task.chunk);
    if (piece.bytes == 0) {
      return true;
    }
    const auto chunks = static_cast<uint32_t>(pieces(span));
    return reduction_.is_copy() ? receive(ex, task.chunk, chunks, writer, piece)
                                : reduce(ex, task.chunk, chunks, piece);
  }

 private:
  [[nodiscard]] constexpr uint64_t pieces(Span span) const {
    return span.bytes <= direct_limit_ ? 0 : cutter_.pieces(span.bytes);
  }

  [[nodiscard]] CROSSDOCK_SHARED Piece piece_at(Span span, uint32_t chunk) const {
    return span.bytes <= direct_limit_ ? Piece{} : piece_of(span, chunk, cutter_.piece(span.bytes));
  }

  // A rank's message to itself skips the window. The caller has checked its length.
  [[nodiscard]] CROSSDOCK_SHARED std::byte* own_piece(const ExecutorBase& ex, uint32_t chunk) const {
    return piece_at(ex.context.sent[ex.rank()], chunk).data;
  }

  template <class Executor>
  CROSSDOCK_SHARED bool receive(Executor& ex, uint32_t chunk, uint32_t chunks, int writer,
                                Piece piece) const {
    const bool own = writer == ex.rank();
    if (!own && !inboxes_.await_chunk(ex, chunk, {writer, 1})) {
      return false;
    }
    const std::byte* from = own ? own_piece(ex, chunk) : inboxes_.slot(ex, ex.rank(), writer, chunk);
    ex.copy(piece.data, from, piece.bytes, Target::kResult);
    if (!own) {
      inboxes_.release(ex, chunk, chunks, {writer, 1});
    }
    return true;
  }

  template <class Executor>
  CROSSDOCK_SHARED bool reduce(Executor& ex, uint32_t chunk, uint32_t chunks, Piece piece) const {
    if (!collect(ex, inboxes_, chunk, piece.data, own_piece(ex, chunk))) {
      return false;
    }
    ex.reduce({1, ex.ranks(), piece.bytes}, reduction_, Target::kResult, nullptr);
    inboxes_.release(ex, chunk, chunks, ex.others());
    return true;
  }

  Direct direct_;
  uint32_t direct_limit_;
  Reduction reduction_;
  Inboxes inboxes_{};
  Cutter cutter_{};
  Pipeline<2> pipeline_;
};

}  // namespace crossdock
