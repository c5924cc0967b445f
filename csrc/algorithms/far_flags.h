// How ranks of a group that spans hosts signal each other. Such groups' algorithms are called far.
//
// Their flags and fingerprints live on boards, in host memory that the proxy can write. A rank polls
// only its own board. It stores to a neighbour's, and asks the proxy for anything further away.
#pragma once

#include "algorithms/wait.h"
#include "core/divisor.h"

namespace crossdock {

// Marks the jobs that run in such groups.
struct Far {};

template <class Job>
inline constexpr bool kIsFar = std::is_base_of_v<Far, Job>;

CROSSDOCK_SHARED const Atlas& atlas_of(const ExecutorBase& ex) { return *ex.context.far.atlas; }
CROSSDOCK_SHARED int home(const ExecutorBase& ex) { return ex.context.far.host; }
CROSSDOCK_SHARED bool is_near(const ExecutorBase& ex, int rank) {
  return atlas_of(ex).host_of(rank) == home(ex);
}

// The `i`th host, counted from the one after this rank's, which spreads the load on the links.
CROSSDOCK_SHARED int host_after(const ExecutorBase& ex, int i) {
  return Peers{home(ex) + 1, 0}.at(i, atlas_of(ex).hosts());
}

// The order in which to read: this host, and then the others as they get round to it.
CROSSDOCK_SHARED int host_before(const ExecutorBase& ex, int i) {
  return host_after(ex, atlas_of(ex).hosts() - 1 - i);
}

// From the start of a window to `offset` in the half that this operation uses.
CROSSDOCK_SHARED uint32_t in_half(const ExecutorBase& ex, uint32_t offset) {
  return ((ex.sequence & 1) != 0 ? ex.context.layout.payload_bytes() : 0) + offset;
}

// `owner` is on this host.
CROSSDOCK_SHARED std::byte* far_window(const ExecutorBase& ex, int owner, uint32_t offset) {
  return ex.context.far.windows + (atlas_of(ex).seat_of(owner) * ex.context.layout.window_bytes()) +
         in_half(ex, offset);
}

// One lane hands a command to the proxy, after all that it has seen written. Returns false on failure.
template <class Executor>
CROSSDOCK_SHARED bool post(Executor& ex, int peer, const Notice& notice, const Cargo& cargo) {
  Progress& progress = *ex.context.progress;
  CommandQueue& queue = *ex.context.far.commands;
  const uint64_t number = add_relaxed(progress.commands_posted, 1);
  // The private copy saves most commands a round trip to host memory.
  if (uint64_t taken = load_flag(progress.commands_taken); number - taken >= CommandQueue::kSlots) {
    if (!await(ex, ex.rank(),
               [&] { return number - (taken = load_flag(queue.taken)) < CommandQueue::kSlots; })) {
      return false;
    }
    store_flag(progress.commands_taken, taken);
  }
  put_command(queue, number, peer, notice, cargo);
  ex.wake_proxy();
  return true;
}

// Who is told: the rank whose window takes the cargo, and some seats of its host.
struct Audience {
  int rank;
  int first_seat;
  int last_seat;

  CROSSDOCK_SHARED static Audience one(const ExecutorBase& ex, int rank) {
    const int seat = atlas_of(ex).seat_of(rank);
    return {rank, seat, seat};
  }

  CROSSDOCK_SHARED static Audience whole(const ExecutorBase& ex, int host) {
    return {atlas_of(ex).gateway(ex.rank(), host), 0, atlas_of(ex).seats(host) - 1};
  }
};

// One lane. The cargo of a neighbour is already in place.
template <class Executor>
CROSSDOCK_SHARED bool notify(Executor& ex, Audience audience, uint32_t offset, const Fingerprint& words,
                             uint16_t word_count, const Cargo& cargo) {
  if (!is_near(ex, audience.rank)) {
    const Notice notice{words, static_cast<uint32_t>(ex.context.layout.half(0, ex.sequence)) + offset,
                        static_cast<uint8_t>(audience.first_seat), static_cast<uint8_t>(audience.last_seat),
                        word_count};
    return post(ex, audience.rank, notice, cargo);
  }
  fence_before_words();
  CROSSDOCK_NO_UNROLL
  for (int seat = audience.first_seat; seat <= audience.last_seat; ++seat) {
    for (int i = 0; i < word_count; ++i) {
      store_word(ex.template window<uint64_t>(seat, offset)[i], words[i]);
    }
  }
  return true;
}

// Sends this rank's fingerprint to each host: once, or once for each run of seats with one length.
template <class Executor>
CROSSDOCK_SHARED void announce_far(Executor& ex) {
  const Spans& sent = ex.context.sent;
  for_lanes(ex, atlas_of(ex).hosts(), [&](int i) {
    const int host = host_after(ex, i);
    const Audience all = Audience::whole(ex, host);
    auto tell = [&](Audience run) {
      Fingerprint words;
      for (int word = 0; word < kFingerprintWords; ++word) {
        words[word] = fingerprint_stamp(ex.sequence) |
                      fingerprint_word(ex.context, sent, atlas_of(ex).member(host, run.first_seat), word);
      }
      notify(ex, run, Layout::fingerprint(ex.rank()), words, kFingerprintWords, {});
    };
    // The gateway's own run goes last, because with that it may finish and leave.
    const int gateway = atlas_of(ex).seat_of(all.rank);
    Audience last = all;
    for (Audience run = all; run.first_seat <= all.last_seat; run.first_seat = run.last_seat + 1) {
      const int peer = atlas_of(ex).member(host, run.first_seat);
      run.last_seat = run.first_seat;
      while (run.last_seat < all.last_seat &&
             sent[atlas_of(ex).member(host, run.last_seat + 1)].bytes == sent[peer].bytes) {
        ++run.last_seat;
      }
      if (run.first_seat <= gateway && gateway <= run.last_seat) {
        last = run;
      } else {
        tell(run);
      }
    }
    tell(last);
  });
}

// Where a flag is in its row, and whose silence it would be.
struct Column {
  int index;
  int peer;
};

// The flags of one row, slot and lap. Each also says which rows of its parcel are there.
struct Flags {
  FlagRow row;
  uint32_t slot;
  uint32_t lap;

  // The team waits for `column(i)`, for each i below `count`; a column of nobody is skipped. Always a
  // barrier. `masks`, if any, gets the rows of each.
  template <class Executor, class ColumnAt>
  CROSSDOCK_SHARED bool await_each(Executor& ex, int count, ColumnAt column_at,
                                   int32_t* masks = nullptr) const {
    bool ok = true;
    for_lanes(ex, count, [&](int i) {
      const Column column = column_at(i);
      uint64_t seen = 0;
      ok = ok && (column.peer == Atlas::kNobody || await(ex, column.peer, [&] {
                    seen = load_flag(word(ex, column.index));
                    return (seen ^ tag(ex)) >> Cargo::kMostRows == 0;
                  }));
      if (masks != nullptr) {
        masks[i] = static_cast<uint16_t>(seen);
      }
    });
    return ex.all(ok);
  }

  // As await_each, for the credits of the lap before, if there was one.
  template <class Executor, class ColumnAt>
  CROSSDOCK_SHARED bool await_credits(Executor& ex, int count, ColumnAt column_at) const {
    return Flags{row, slot, lap - 1}.await_each(ex, lap == 0 ? 0 : count, column_at);
  }

  // Of a flag that has been awaited.
  [[nodiscard]] CROSSDOCK_SHARED uint16_t mask(const ExecutorBase& ex, int column) const {
    return static_cast<uint16_t>(load_word(word(ex, column)));
  }

  // One lane, after a barrier.
  template <class Executor>
  CROSSDOCK_SHARED bool raise(Executor& ex, Audience audience, int column, const Cargo& cargo = {}) const {
    return notify(ex, audience, ex.context.layout.flag(row, column, slot), {tag(ex) | cargo.mask}, 1, cargo);
  }

 private:
  [[nodiscard]] CROSSDOCK_SHARED uint64_t tag(const ExecutorBase& ex) const {
    return lap_tag(ex, lap) << Cargo::kMostRows;
  }

  [[nodiscard]] CROSSDOCK_SHARED uint64_t& word(const ExecutorBase& ex, int column) const {
    return *ex.window<uint64_t>(ex.context.seat, ex.context.layout.flag(row, column, slot));
  }
};

// After a barrier, calls `raise(i)` for each i below `count`, spread over the lanes. Returns false if
// any call did.
template <class Executor, class Raise>
CROSSDOCK_SHARED bool raise_each(Executor& ex, int count, Raise raise) {
  ex.sync();
  bool ok = true;
  for_lanes(ex, count, [&](int i) { ok = ok && raise(i); });
  return ex.all(ok);
}

}  // namespace crossdock
