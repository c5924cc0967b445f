#pragma once

#include "core/atlas.h"
#include "transport/layout.h"

namespace crossdock {

// How many chunks a lane holds, and how far its readers stay behind its writer.
struct Flight {
  uint32_t depth;
  uint32_t lag;
};

// Bytes of a rank's window for one kind of lane.
struct Allowance {
  uint32_t slot;  // the best size for one task
  uint64_t held;  // in all of the slots
  uint64_t lead;  // written before the first is read

  [[nodiscard]] constexpr Allowance times(uint32_t factor) const {
    return {slot * factor, held * factor, lead * factor};
  }
};

// What algorithms size their pieces by. It follows from the topology, and is equal on all ranks.
struct Geometry {
  Layout layout;
  uint32_t widest_row;      // that travels in one piece
  uint32_t smallest_piece;  // below this, another task costs more than it gains
  Allowance ring;
  Allowance inboxes;
  uint32_t max_depth;
  uint32_t executors;  // tasks that a rank runs at once
  uint32_t direct_executors;
  const Atlas* atlas = nullptr;  // if the group spans hosts
  int host = 0;                  // this rank's

  [[nodiscard]] constexpr int ranks() const { return layout.ranks(); }

  [[nodiscard]] constexpr Geometry with_direct_executors(uint32_t count) const {
    Geometry changed = *this;
    changed.direct_executors = greater(count, 1);
    return changed;
  }

  // The same executors in a group that spans hosts, where every slot is a message on the network.
  [[nodiscard]] constexpr Geometry across_hosts(const Atlas& hosts, int rank, Allowance lanes) const {
    constexpr uint32_t kSmallestMessage = 16 * kKiB;
    Geometry far = *this;
    far.layout = Layout::across_hosts(layout.window_bytes(), hosts.ranks());
    far.smallest_piece = lesser(kSmallestMessage, lanes.slot);
    far.ring = far.inboxes = lanes;
    far.atlas = &hosts;
    far.host = hosts.host_of(rank);
    return far;
  }

  // `wanted`, or less if the window could not hold a few such slots for each of `lanes`.
  [[nodiscard]] constexpr uint32_t fit_slot(uint32_t wanted, uint32_t lanes) const {
    const uint32_t room = layout.payload_bytes() / (lanes * kShallowest);
    return round_down(lesser(wanted, room), Layout::kLine);
  }

  [[nodiscard]] constexpr Flight flight(Allowance allowance, uint32_t slot, uint32_t lanes,
                                        uint64_t chunks) const {
    const uint32_t room = layout.payload_bytes() / (slot * lanes);
    auto slots_in = [&](uint64_t bytes) {
      return static_cast<uint32_t>(lesser<uint64_t>(bytes / slot / lanes, room));
    };
    const uint32_t wanted = greater(slots_in(allowance.held), kShallowest);
    const uint32_t depth = lesser(lesser(wanted, room), lesser(max_depth, layout.max_depth()));
    const uint32_t lead = greater(slots_in(allowance.lead), 1);
    // What fits without credits is all written first. Otherwise leave time for credits to return.
    return {depth,
            chunks <= lesser(depth, lead) ? static_cast<uint32_t>(chunks) : lesser(lead, depth * 2 / 3)};
  }

 private:
  static constexpr uint32_t kShallowest = 4;
};

// Cuts a message into pieces, small enough to occupy all executors and no larger than a slot.
struct Cutter {
  uint32_t slot_bytes;
  uint32_t smallest;
  uint32_t wanted_pieces;

  Cutter() = default;
  // Each piece makes `tasks_per_piece` tasks.
  constexpr Cutter(const Geometry& geometry, uint32_t slot_bytes, uint32_t tasks_per_piece)
      : slot_bytes(slot_bytes),
        smallest(geometry.smallest_piece),
        wanted_pieces(greater(geometry.executors / greater(tasks_per_piece, 1), 1)) {}

  [[nodiscard]] constexpr uint32_t piece(uint64_t bytes) const {
    if (bytes >= uint64_t{slot_bytes} * wanted_pieces) {
      return slot_bytes;
    }
    const uint32_t share = ceil_div(static_cast<uint32_t>(bytes), wanted_pieces);
    return lesser(round_up(greater(share, smallest), Layout::kLine), slot_bytes);
  }

  [[nodiscard]] constexpr uint64_t pieces(uint64_t bytes) const { return ceil_div(bytes, piece(bytes)); }
};

}  // namespace crossdock
