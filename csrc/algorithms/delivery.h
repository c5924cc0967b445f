// A batch of sends and recvs whose messages match in order, as one job for any number of executors.
//
// No order of blocking tasks would do, because the peers may batch differently. So an executor holds one
// ticket of each way, and moves whichever of those chunks is ready. The earliest unfinished chunk of every
// way is therefore in the hands of an executor that runs, and one is enough.
#pragma once

#include "algorithms/run.h"
#include "algorithms/way.h"

namespace crossdock {

class Delivery {
 public:
  static constexpr int kMostLegs = 256;

  struct Item {
    Span span;
    Envelope envelope;
    uint32_t first_chunk;  // within its leg
    uint32_t end_chunk;
  };

  // The items of one way. Its progress has the position as its sequence.
  struct Leg {
    Way way;
    Progress* progress;
    uint32_t first_item;
    uint32_t chunks;
    uint64_t bytes;

    Item append(Span span, Envelope envelope) {
      const uint32_t first = chunks;
      chunks += way.chunks(span.bytes);
      bytes += span.bytes;
      return {span, envelope, first, chunks};
    }
  };

  // Where a leg starts, for all executors of a party.
  struct Start {
    uint64_t position;
    uint32_t credits_owed;
  };

  // An executor's own memory.
  struct Hand {
    std::array<uint32_t, kMostLegs> tickets;
    std::array<bool, kMostLegs> ready;
  };

  // Which of the launch's executors this is. `together`: all are sure to run at once.
  struct Place {
    uint32_t executor;
    uint32_t executors;
    bool together;
  };

  constexpr Delivery(const Leg* legs, int leg_count, const Item* items)
      : legs_(legs), leg_count_(leg_count), items_(items) {}

  [[nodiscard]] constexpr int legs() const { return leg_count_; }
  [[nodiscard]] constexpr const Leg& leg(int i) const { return legs_[i]; }

  // For each leg, at least one thread of each party, with `claims`.
  CROSSDOCK_SHARED Entry enter(const Context& context, int i, Start& start, bool claims = true) const {
    const Leg& leg = legs_[i];
    const Entry entry = claim_for(*leg.progress, context.launch, claims);
    start = {entry.sequence, load_word(leg.progress->credits_owed)};
    if (!entry.admitted && !entry.failed) {
      report(context, leg, items_[leg.first_item], Cause::kOverlap, {});
    }
    return entry;
  }

  // One lane of each executor, for each leg. At first each draws only its share, so that the quickest does
  // not take the first chunk of every way.
  CROSSDOCK_SHARED void deal(Hand& hand, uint32_t i, Place place) const {
    const uint32_t shares = lesser(place.executors, leg_count_);
    const bool is_share = place.executor % shares == i % shares;
    hand.tickets[i] = is_share ? draw(legs_[i]) : (place.together ? legs_[i].chunks : kUndrawn);
  }

  // Returns false on failure.
  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, Hand& hand, const Start* starts) const {
    bool worried = false;
    bool first_round = true;
    for (auto backoff = ex.backoff();; first_round = false) {
      bool finished = true;
      bool ok = true;
      for_lanes(ex, leg_count_, [&](int i) {
        const bool draws = !first_round && hand.tickets[i] == kUndrawn;
        const uint32_t ticket = hand.tickets[i] = draws ? draw(legs_[i]) : hand.tickets[i];
        if ((first_round || draws) && ticket == 0) {
          pay_credits(legs_[i].way, starts[i]);
        }
        const bool holds = ticket < legs_[i].chunks;
        hand.ready[i] =
            holds && look(ex, legs_[i], item_of(legs_[i], ticket), starts[i].position + ticket, worried, ok);
        finished = finished && !holds && ticket != kUndrawn;
      });
      if (ex.all(finished)) {
        return true;
      }
      bool moved = false;
      CROSSDOCK_NO_UNROLL
      for (int i = 0; i < leg_count_; ++i) {
        if (hand.ready[i]) {
          const uint32_t ticket = hand.tickets[i];
          // The last lane draws while the first starts the copy.
          const bool draws = ex.lane() == ex.width() - 1;
          const uint32_t next = draws && ticket + 1 < legs_[i].chunks ? draw(legs_[i]) : legs_[i].chunks;
          ok =
              move<false>(ex, legs_[i], item_of(legs_[i], ticket), starts[i].position + ticket, ticket) && ok;
          if (draws) {
            hand.tickets[i] = next;
          }
          moved = true;
        }
      }
      if (!ex.all(ok)) {
        return false;
      }
      worried = !moved && backoff.pause();
    }
  }

  // In place of deal and run, for a few short messages: each chunk has an executor, and all run at once.
  template <class Executor>
  CROSSDOCK_SHARED bool run_chunk(Executor& ex, int leg, int item, uint32_t ticket, Start start) const {
    if (ticket == 0 && ex.lane() == 1 % ex.width()) {
      pay_credits(legs_[leg].way, start);
    }
    bool ok = true;
    bool worried = false;
    for (auto backoff = ex.backoff();
         ex.lane() == 0 && !look(ex, legs_[leg], items_[item], start.position + ticket, worried, ok) && ok;) {
      worried = backoff.pause();
    }
    return ex.all(ok) && move<true>(ex, legs_[leg], items_[item], start.position + ticket, ticket);
  }

  // One thread, once for each leg, after all parties have ended.
  CROSSDOCK_SHARED void leave(int i, Start start, bool failed) const {
    const Leg& leg = legs_[i];
    Progress& progress = *leg.progress;
    progress.next_ticket = 0;
    progress.parties_done = 0;
    if (failed) {
      store_word(progress.failed, 1);
      return;
    }
    add_relaxed(progress.peer_bytes_sent, leg.way.sends() ? leg.bytes : 0);
    store_word(progress.credits_owed, credits_deferred(leg));
    store_word(progress.sequence, start.position + leg.chunks);
    store_word(progress.owner, 0);
  }

  template <class Visit>
  CROSSDOCK_SHARED void for_each_result(const Context& /*context*/, Visit visit) const {
    for (int i = 0; i < leg_count_; ++i) {
      const Item* item = items_ + legs_[i].first_item;
      for (bool more = !legs_[i].way.sends(); more; more = item++->end_chunk < legs_[i].chunks) {
        visit(item->span);
      }
    }
  }

 private:
  static constexpr uint32_t kUndrawn = UINT32_MAX;

  CROSSDOCK_SHARED static uint32_t draw(const Leg& leg) { return add_relaxed(leg.progress->next_ticket, 1); }

  // A launch leaves its last credits to the next, because the boundary between the two saves it a fence.
  static constexpr uint32_t credits_deferred(const Leg& leg) {
    return leg.way.sends() || leg.way.is_far() ? 0 : lesser(leg.chunks, ceil_div(leg.way.depth(), 8));
  }

  CROSSDOCK_SHARED static void pay_credits(const Way& way, Start start) {
    CROSSDOCK_NO_UNROLL
    for (uint32_t owed = start.credits_owed; owed > 0; --owed) {
      way.credit_unfenced(start.position - owed);
    }
  }

  [[nodiscard]] CROSSDOCK_SHARED const Item& item_of(const Leg& leg, uint32_t ticket) const {
    const Item* item = items_ + leg.first_item;
    while (item->end_chunk <= ticket) {
      ++item;
    }
    return *item;
  }

  CROSSDOCK_SHARED_COLD static Cause obstacle(const Context& context, const Leg& leg, uint64_t elapsed_ns) {
    if (elapsed_ns > kStallNanoseconds) {
      Stall& stall = leg.way.status().stall;
      store_word(stall.mail, static_cast<uint32_t>(leg.way.sends() ? Mail::Kind::kSend : Mail::Kind::kRecv));
      note_stall(stall, leg.way.peer(), elapsed_ns);
    }
    const Cause cause = load_flag(leg.progress->failed) != 0 ? Cause::kAborted : leg.way.obstacle();
    return cause != Cause::kNone ? cause : expiry(leg.way.status(), elapsed_ns, context.timeout_ns);
  }

  // Returns false. Both ways of a link have one status page, which the first to fail takes.
  CROSSDOCK_SHARED_COLD static bool report(const Context& context, const Leg& leg, const Item& item,
                                           Cause cause, Envelope found) {
    if (replace_if(leg.way.link_failed(), 0, 1) == 0) {
      Fault& fault = leg.way.status().fault;
      fault.cause = cause;
      fault.peer = leg.way.peer();
      fault.timeout_ns = context.timeout_ns;
      fault.mail = {leg.way.sends() ? Mail::Kind::kSend : Mail::Kind::kRecv, true, item.envelope, found};
      store_flag(leg.way.status().faulted, 1);
    }
    // Only now, or an executor that stops for this could report that as the cause.
    store_flag(leg.progress->failed, 1);
    return false;
  }

  // One lane. Returns whether the chunk can be moved, and clears `ok` if it never will be.
  template <class Executor>
  CROSSDOCK_SHARED bool look(Executor& ex, const Leg& leg, const Item& item, uint64_t position, bool worried,
                             bool& ok) const {
    Cause cause = worried ? obstacle(ex.context, leg, ex.now() - ex.started) : Cause::kNone;
    Envelope found = item.envelope;
    if (leg.way.is_ready(position, found)) {
      if (found == item.envelope) {
        return true;
      }
      cause = Cause::kMismatch;
    }
    ok = ok && (cause == Cause::kNone || report(ex.context, leg, item, cause, found));
    return false;
  }

  // Has a barrier. Returns false, on some lanes, on failure.
  template <bool kAllShort, class Executor>
  CROSSDOCK_SHARED static bool move(Executor& ex, const Leg& leg, const Item& item, uint64_t position,
                                    uint32_t ticket) {
    const Way& way = leg.way;
    const Piece piece = way.piece(item.span, ticket - item.first_chunk);
    const bool ok = way.move<kAllShort>(ex, position, piece, item.envelope, [&](auto take) {
      Cause cause = Cause::kNone;
      for (auto backoff = ex.backoff(); !take();) {
        if (cause != Cause::kNone) {
          return report(ex.context, leg, item, cause, {});
        }
        cause = backoff.pause() ? obstacle(ex.context, leg, ex.now() - ex.started) : Cause::kNone;
      }
      return true;
    });
    ex.sync();
    if (ticket + credits_deferred(leg) < leg.chunks) {
      way.answer(ex, position, item.envelope, piece.bytes);
    }
    return ok;
  }

  const Leg* legs_;
  int leg_count_;
  const Item* items_;
};

}  // namespace crossdock
