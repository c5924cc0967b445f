#pragma once

#include "algorithms/counting.h"
#include "algorithms/geometry.h"
#include "algorithms/lanes.h"

namespace crossdock {

// The first step of a dispatch on one host.
//
// Tasks: one per block of tokens, then one per peer, then one that places.
class Route : public Counting {
 public:
  Route(const Geometry& geometry, const Arguments& arguments)
      : Counting(arguments),
        ranks_(geometry.ranks()),
        inboxes_(geometry.layout.payload(), round_up(tally_bytes(), Layout::kLine), 1) {}

  [[nodiscard]] constexpr uint32_t tasks() const { return blocks() + ranks_ + 1; }
  [[nodiscard]] constexpr uint32_t window_bytes() const { return ranks_ * inboxes_.slot_bytes; }

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    const int peer_index = static_cast<int>(ticket) - blocks();
    if (peer_index < 0) {
      count_block(ex, static_cast<int>(ticket));
      return true;
    }
    if (peer_index < ranks_) {
      if (!await_blocks(ex)) {
        return false;
      }
      const int peer = ex.everyone().at(peer_index, ranks_);
      const Turn turn = inboxes_.write(0, {peer, 1});
      fill_tally(ex, peer, inboxes_.slot(ex, peer, ex.rank(), turn));
      turn.end(ex);
      return true;
    }
    const Turn turn = inboxes_.read(0, ex.everyone(), /*reused=*/false);
    if (!turn.begin(ex)) {
      return false;
    }
    place(ex, [&](int owner) { return inboxes_.slot(ex, ex.rank(), owner, turn); });
    return true;
  }

 private:
  int ranks_;
  Inboxes inboxes_;
};

}  // namespace crossdock
