// Lanes between hosts. As on one host, they carry numbered chunks through a few slots under credits.
// A credit also proves that the slot has been sent, so its source may be written again.
#pragma once

#include "algorithms/far_flags.h"
#include "algorithms/geometry.h"

namespace crossdock {

// Some lanes of every window.
struct Slots {
  uint32_t offset = 0;
  uint32_t slot_bytes = 0;
  Divisor depth;

  Slots() = default;
  constexpr Slots(uint32_t offset, uint32_t slot_bytes, uint32_t depth)
      : offset(offset), slot_bytes(slot_bytes), depth(depth) {}

  [[nodiscard]] constexpr uint32_t at(int lane, uint32_t chunk) const {
    return offset + (((lane * depth.value()) + (chunk % depth)) * slot_bytes);
  }
  // The lanes that follow the first `lanes` of these.
  [[nodiscard]] constexpr Slots after(int lanes) const { return {at(lanes, 0), slot_bytes, depth.value()}; }
  [[nodiscard]] constexpr Flags flags(FlagRow row, uint32_t chunk) const {
    return {row, chunk % depth, chunk / depth};
  }
  [[nodiscard]] constexpr uint32_t next_in_slot(uint32_t chunk) const { return chunk + depth.value(); }
};

// A ring for all hosts. Its writer fills a slot of its own window, which the proxy copies to the writer's
// gateways. Each host's ranks pull from there, and return one credit for all writers of a host.
struct Relay : Slots {
  Relay() = default;
  explicit constexpr Relay(const Slots& slots) : Slots(slots) {}

  [[nodiscard]] CROSSDOCK_SHARED std::byte* slot(const ExecutorBase& ex, int writer, uint32_t chunk) const {
    const Atlas& atlas = atlas_of(ex);
    return far_window(ex, atlas.gateway(writer, home(ex)), at(atlas.lane(writer, home(ex)), chunk));
  }

  template <class Executor>
  CROSSDOCK_SHARED bool await_room(Executor& ex, uint32_t chunk) const {
    return flags(FlagRow::kRingCredit, chunk).await_credits(ex, ex.ranks(), [](int reader) {
      return Column{reader, reader};
    });
  }

  // One lane, after a barrier. The cargo is at `from`, within the half.
  template <class Executor>
  CROSSDOCK_SHARED bool send(Executor& ex, uint32_t chunk, int host, uint32_t from, Cargo cargo,
                             FlagRow row = FlagRow::kRingReady) const {
    cargo.from = in_half(ex, from);
    cargo.to = in_half(ex, at(atlas_of(ex).lane(ex.rank(), host), chunk));
    return flags(row, chunk).raise(ex, Audience::whole(ex, host), ex.rank(), cargo);
  }

  // Sends each host its `cargo_for(host)` from this rank's slot.
  template <class Executor, class CargoFor>
  CROSSDOCK_SHARED bool publish(Executor& ex, uint32_t chunk, CargoFor cargo_for) const {
    return raise_each(ex, atlas_of(ex).hosts(), [&](int i) {
      const int host = host_after(ex, i);
      return send(ex, chunk, host, at(atlas_of(ex).lane(ex.rank(), home(ex)), chunk), cargo_for(host));
    });
  }

  // Waits for those of a host's ranks for which `writes(rank)` holds.
  template <class Executor, class Writes>
  CROSSDOCK_SHARED bool await_host(Executor& ex, uint32_t chunk, int host, Writes writes) const {
    return flags(FlagRow::kRingReady, chunk).await_each(ex, atlas_of(ex).seats(host), [&](int seat) {
      const int writer = atlas_of(ex).member(host, seat);
      return Column{writer, writes(writer) ? writer : Atlas::kNobody};
    });
  }

  template <class Executor>
  CROSSDOCK_SHARED bool release_host(Executor& ex, uint32_t chunk, int host, uint32_t chunks) const {
    return raise_each(ex, next_in_slot(chunk) < chunks ? 1 : 0, [&](int) {
      return flags(FlagRow::kRingCredit, chunk).raise(ex, Audience::whole(ex, host), ex.rank());
    });
  }
};

// A slot on its way to one reader: in the reader's window if that is near, and else in an outbox.
struct Outlet {
  int reader;
  Flags ready;
  int ready_column;
  FlagRow credit_row;
  int credit_column;
  uint32_t outbox;
  uint32_t inbox;

  [[nodiscard]] CROSSDOCK_SHARED std::byte* slot(const ExecutorBase& ex) const {
    return is_near(ex, reader) ? far_window(ex, reader, inbox) : far_window(ex, ex.rank(), outbox);
  }

  template <class Executor>
  CROSSDOCK_SHARED bool open(Executor& ex) const {
    return Flags{credit_row, ready.slot, ready.lap}.await_credits(
        ex, 1, [&](int) { return Column{credit_column, reader}; });
  }

  template <class Executor>
  CROSSDOCK_SHARED bool close(Executor& ex, Cargo cargo) const {
    cargo.from = in_half(ex, outbox);
    cargo.to = in_half(ex, inbox);
    count_sent(ex, reader != ex.rank() && is_near(ex, reader) ? count_bits(cargo.mask) * cargo.row_bytes : 0);
    return raise_each(ex, 1,
                      [&](int) { return ready.raise(ex, Audience::one(ex, reader), ready_column, cargo); });
  }
};

// The lanes of a reduction. Each rank pushes what it has for an owner to the owner's gateway on its host.
// The gateway merges those and forwards the result, and the owner merges the results of all hosts.
class Funnel {
 public:
  // One merge: for a ward, or the last one, for this rank.
  struct Merge {
    int owner;
    uint32_t chunk;
    bool last;
  };

  Funnel() = default;
  constexpr Funnel(const Atlas& atlas, const Slots& slots)
      : pushed_(slots),
        outboxes_(pushed_.after(atlas.most_lane_seats())),
        inboxes_(outboxes_.after(atlas.most_lanes())) {}

  static constexpr int lanes(const Atlas& atlas) {
    return atlas.most_lane_seats() + atlas.most_lanes() + atlas.hosts();
  }

  [[nodiscard]] constexpr uint32_t next_in_slot(uint32_t chunk) const { return pushed_.next_in_slot(chunk); }

  [[nodiscard]] CROSSDOCK_SHARED Outlet push(const ExecutorBase& ex, int owner, uint32_t chunk) const {
    const int column = pushed_column(ex, owner, ex.context.seat);
    return {atlas_of(ex).gateway(owner, home(ex)),
            pushed_.flags(FlagRow::kPushReady, chunk),
            column,
            FlagRow::kPushCredit,
            owner,
            0,
            pushed_.at(column, chunk)};
  }

  [[nodiscard]] CROSSDOCK_SHARED Outlet forward(const ExecutorBase& ex, int owner, uint32_t chunk) const {
    return {owner,
            inboxes_.flags(FlagRow::kInboxReady, chunk),
            ex.rank(),
            FlagRow::kInboxCredit,
            owner,
            outboxes_.at(atlas_of(ex).lane(owner, home(ex)), chunk),
            inboxes_.at(home(ex), chunk)};
  }

  // A merge's inputs are in the order of seats, or of hosts.
  CROSSDOCK_SHARED static int inputs(const ExecutorBase& ex, Merge merge) {
    return merge.last ? atlas_of(ex).hosts() : atlas_of(ex).seats(home(ex));
  }

  CROSSDOCK_SHARED static int writer(const ExecutorBase& ex, Merge merge, int input) {
    return merge.last ? atlas_of(ex).gateway(ex.rank(), input) : atlas_of(ex).member(home(ex), input);
  }

  [[nodiscard]] CROSSDOCK_SHARED std::byte* slot(const ExecutorBase& ex, Merge merge, int input) const {
    return far_window(ex, ex.rank(),
                      merge.last ? inboxes_.at(input, merge.chunk)
                                 : pushed_.at(pushed_column(ex, merge.owner, input), merge.chunk));
  }

  // Input `skipped` does not come through a slot.
  template <class Executor>
  CROSSDOCK_SHARED bool await_inputs(Executor& ex, Merge merge, int skipped, int32_t* masks) const {
    auto column_at = [&](int input) {
      const int peer = writer(ex, merge, input);
      return Column{merge.last ? peer : pushed_column(ex, merge.owner, input),
                    input == skipped ? Atlas::kNobody : peer};
    };
    return pushed_.flags(merge.last ? FlagRow::kInboxReady : FlagRow::kPushReady, merge.chunk)
        .await_each(ex, inputs(ex, merge), column_at, masks);
  }

  template <class Executor>
  CROSSDOCK_SHARED bool release_inputs(Executor& ex, Merge merge, int skipped, bool reused) const {
    const Flags credits =
        pushed_.flags(merge.last ? FlagRow::kInboxCredit : FlagRow::kPushCredit, merge.chunk);
    return raise_each(ex, reused ? inputs(ex, merge) : 0, [&](int input) {
      return input == skipped || credits.raise(ex, Audience::one(ex, writer(ex, merge, input)), merge.owner);
    });
  }

 private:
  CROSSDOCK_SHARED static int pushed_column(const ExecutorBase& ex, int owner, int seat) {
    return (atlas_of(ex).lane(owner, home(ex)) * atlas_of(ex).seats(home(ex))) + seat;
  }

  Slots pushed_;
  Slots outboxes_;
  Slots inboxes_;
};

// A copy of any length. Slots between hosts are larger than a mover's limit.
template <class Executor>
CROSSDOCK_SHARED void copy_in_steps(Executor& ex, std::byte* to, const std::byte* from, uint32_t bytes,
                                    Flow flow) {
  CROSSDOCK_NO_UNROLL
  for (uint32_t done = 0; done < bytes; done += Executor::kWidestCopy) {
    ex.copy(to + done, from + done, lesser(bytes - done, Executor::kWidestCopy), flow);
  }
}

// Counts what this rank pulls from a neighbour's window.
template <class Executor>
CROSSDOCK_SHARED void count_pulled(Executor& ex, int writer, uint64_t bytes) {
  count_sent(ex, atlas_of(ex).gateway(writer, home(ex)) != ex.rank() ? bytes : 0);
}

}  // namespace crossdock
