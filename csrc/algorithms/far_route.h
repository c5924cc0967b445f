#pragma once

#include "algorithms/counting.h"
#include "algorithms/far_lanes.h"

namespace crossdock {

// Route across hosts. A rank sends each host the tallies for all of its seats in one message.
//
// Tasks: one per block of tokens, then one per host, then one that places.
class FarRoute : public Counting, public Far {
 public:
  FarRoute(const Geometry& geometry, const Arguments& arguments)
      : Counting(arguments), hosts_(geometry.atlas->hosts()), pitch_(round_up(tally_bytes(), kVectorBytes)) {
    relay_ = Relay({0, round_up(geometry.atlas->most_seats() * pitch_, Layout::kLine), 1});
    outbox_ = relay_.at(geometry.atlas->most_lanes(), 0);
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return blocks() + hosts_ + 1; }

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    const int host_index = static_cast<int>(ticket) - blocks();
    if (host_index < 0) {
      count_block(ex, static_cast<int>(ticket));
      return true;
    }
    if (host_index < hosts_) {
      return await_blocks(ex) && tell(ex, host_after(ex, host_index));
    }
    if (!relay_.flags(kReady, 0).await_each(ex, ex.ranks(), [](int owner) { return Column{owner, owner}; })) {
      return false;
    }
    place(ex, [&](int owner) { return relay_.slot(ex, owner, 0) + (ex.context.seat * pitch_); });
    return true;
  }

 private:
  // Not the ring's, which a dispatch in the same operation uses.
  static constexpr FlagRow kReady = FlagRow::kInboxReady;

  template <class Executor>
  CROSSDOCK_SHARED bool tell(Executor& ex, int host) const {
    const Atlas& atlas = atlas_of(ex);
    const uint32_t from = host == home(ex) ? relay_.at(atlas.lane(ex.rank(), host), 0)
                                           : outbox_ + (atlas.before(host) * pitch_);
    CROSSDOCK_NO_UNROLL
    for (int seat = 0; seat < atlas.seats(host); ++seat) {
      fill_tally(ex, atlas.member(host, seat), far_window(ex, ex.rank(), from + (seat * pitch_)));
    }
    return raise_each(ex, 1, [&](int) {
      return relay_.send(ex, 0, host, from, Cargo::plain(atlas.seats(host) * pitch_), kReady);
    });
  }

  int hosts_;
  uint32_t pitch_;
  Relay relay_;
  uint32_t outbox_;
};

}  // namespace crossdock
