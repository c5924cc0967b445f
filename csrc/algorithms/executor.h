// The vocabulary in which algorithms are written.
//
// An executor is a team of lanes that runs one task at a time: two warps of a CUDA block, or one
// CPU thread. Every lane runs the same algorithm code. An executor derives from ExecutorBase and has:
//
//   lane(), width()           this lane's index, and how many lanes there are
//   sync(), all(bool)         a barrier for the team; `all` also votes
//   claim()                   the next ticket of the operation
//   batch(), scratch()        the team's own memory; the movers below overwrite scratch
//   count_in_order(key, c)    c[key]++, in lane order; a negative key counts nothing
//   signal(peers, at, value)  stores a flag in each peer's window, ordered after all that the team has
//                             read or written in windows
//   signal_word(word, value)  the same, for one flag anywhere
//   now(), backoff()          for waits
//   wake_proxy()              after a command; a kernel cannot, so its host does
//
// and the data movers, each of which is a barrier before and after. All but the reductions read at
// most Geometry::widest_row bytes, except that a copy may have kWidestCopy.
//
//   copy(to, from, bytes, flow)
//   fan_out(shape)                        each row, in a ring, to its links
//   reduce(shape, reduction, flow, mirror)  each row from its links; `mirror` gets a copy of row 0
//   weighted_sum(shape, dtype, weights, flow)  the same, with link i scaled by weights[index[i]]
//   scale_and_dot(shape, scaling)         fan_out, scaled, with each row's dot products
//   quantize(to, scales, from, channels, quantizer)  one row of any length, from a tensor to a ring
//   fill(span, byte)                      of any length, in a tensor
//   reduce_scratch(to, count, pitch, bytes, reduction)  from `count` inputs in scratch
#pragma once

#include "algorithms/operation.h"
#include "algorithms/reduction.h"
#include "algorithms/scales.h"

namespace crossdock {

inline constexpr uint32_t kVectorBytes = 16;

// Consecutive ranks, wrapping round.
struct Peers {
  int first;
  int count;

  [[nodiscard]] constexpr int at(int i, int ranks) const {
    return first + i < ranks ? first + i : first + i - ranks;
  }
};

// What a mover reads and writes, which tells caches what to keep. An inbox has one reader, so a mover
// may destroy what it has read from one.
enum class Place : uint8_t { kTensor, kRing, kInbox };

struct Flow {
  Place from;
  Place to;
  int own_link = -1;  // one input of a reduction that is in a tensor all the same
};

// Rows, each with some links: its inputs in a reduction, or its copies in a fan-out. The links of
// row r are the count[r] entries from r * fan on. A reduction skips a row that is null. Where indices
// are used, the entries between the links have index 0.
struct Batch {
  static constexpr int kRows = 16;
  static constexpr int kLinks = greater(kMaxSeats, kMaxHosts);

  std::array<std::byte*, kRows> row;
  std::array<int32_t, kRows> count;
  std::array<std::byte*, kLinks> link;
  std::array<int32_t, kLinks> index;
};

struct Shape {
  int rows;
  int fan;
  uint32_t bytes;
  bool aligned;  // `bytes` and all pointers are multiples of kVectorBytes
};

// For a link with index i: link = weights[i] * row, and dots[i] = <row, partners + i * pitch>.
struct Scaling {
  DType dtype;
  const float* weights;
  const std::byte* partners;
  uint64_t pitch;
  float* dots;  // null: not wanted
};

// The least scratch that an executor has.
inline constexpr uint32_t kScratchBytes = 28 * kKiB;

class ExecutorBase {
 public:
  CROSSDOCK_SHARED ExecutorBase(const Context& context, uint64_t sequence, uint64_t started)
      : context(context), sequence(sequence), started(started) {}

  [[nodiscard]] CROSSDOCK_SHARED int rank() const { return context.rank; }
  [[nodiscard]] CROSSDOCK_SHARED int ranks() const { return context.layout.ranks(); }
  // Both lists differ by rank, which spreads the load on the links.
  [[nodiscard]] CROSSDOCK_SHARED Peers everyone() const { return {rank(), ranks()}; }
  [[nodiscard]] CROSSDOCK_SHARED Peers others() const { return {rank() + 1, ranks() - 1}; }

  template <class T = std::byte>
  [[nodiscard]] CROSSDOCK_SHARED T* window(int owner, uint32_t offset) const {
    return reinterpret_cast<T*>(context.windows + context.layout.half(owner, sequence) + offset);
  }

  const Context& context;
  uint64_t sequence;
  uint64_t started;
  uint64_t peer_bytes_sent = 0;  // this lane's share
};

// Calls `visit(i)` for each i below `count`, spread over the team's lanes.
template <class Executor, class Visit>
CROSSDOCK_SHARED void for_lanes(Executor& ex, int count, Visit visit) {
  CROSSDOCK_NO_UNROLL
  for (int i = ex.lane(); i < count; i += ex.width()) {
    visit(i);
  }
}

// As for_lanes, with `use(i, load(i))`. A lane starts several loads at once, so that they share a trip to
// memory.
template <class Executor, class Load, class Use>
CROSSDOCK_SHARED void for_lanes_loading(Executor& ex, int count, Load load, Use use) {
  constexpr int kInFlight = 5;
  CROSSDOCK_NO_UNROLL
  for (int i = ex.lane(); i < count;) {
    std::array<decltype(load(0)), kInFlight> loaded{};
    CROSSDOCK_UNROLL
    for (int j = 0; j < kInFlight; ++j) {
      if (i + (j * ex.width()) < count) {
        loaded[j] = load(i + (j * ex.width()));
      }
    }
    // Shifting keeps them in registers, with one copy of `use`.
    CROSSDOCK_NO_UNROLL
    for (int j = 0; j < kInFlight && i < count; ++j, i += ex.width()) {
      use(i, loaded[0]);
      CROSSDOCK_UNROLL
      for (int k = 1; k < kInFlight; ++k) {
        loaded[k - 1] = loaded[k];
      }
    }
  }
}

template <class Executor>
CROSSDOCK_SHARED void count_sent(Executor& ex, uint64_t bytes) {
  ex.peer_bytes_sent += ex.lane() == 0 ? bytes : 0;
}

}  // namespace crossdock
