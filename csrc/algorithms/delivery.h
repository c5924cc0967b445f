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

  // An executor's own memory.
  struct Hand {
    std::array<uint32_t, kMostLegs> tickets;
    std::array<bool, kMostLegs> ready;
  };

  constexpr Delivery(const Leg* legs, int leg_count, const Item* items)
      : legs_(legs), leg_count_(leg_count), items_(items) {}

  [[nodiscard]] constexpr int legs() const { return leg_count_; }
  [[nodiscard]] constexpr const Leg& leg(int i) const { return legs_[i]; }

  // One thread of each party, for each leg. The entry's sequence is the leg's position.
  [[nodiscard]] CROSSDOCK_SHARED Entry enter(const Context& context, int i) const {
    const Leg& leg = legs_[i];
    const Entry entry = claim_for(*leg.progress, context.launch);
    if (!entry.admitted && !entry.failed) {
      report(context, leg, items_[leg.first_item], Cause::kOverlap, {});
    }
    return entry;
  }

  // One lane of each executor, for each leg. At first each draws only its share, so that the quickest does
  // not take the first chunk of every way.
  CROSSDOCK_SHARED void deal(Hand& hand, int i, uint32_t executor, uint32_t executors) const {
    const bool is_share = executors >= static_cast<uint32_t>(leg_count_)
                              ? executor % leg_count_ == static_cast<uint32_t>(i)
                              : i % executors == executor;
    hand.tickets[i] = is_share ? draw(legs_[i]) : kUndrawn;
  }

  // `positions` has what enter gave for each leg. Returns false on failure.
  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, Hand& hand, const uint64_t* positions) const {
    bool worried = false;
    bool first_round = true;
    for (auto backoff = ex.backoff();; first_round = false) {
      bool finished = true;
      bool ok = true;
      for_lanes(ex, leg_count_, [&](int i) {
        const bool draws = !first_round && hand.tickets[i] == kUndrawn;
        if (draws) {
          hand.tickets[i] = draw(legs_[i]);
        }
        if ((first_round || draws) && hand.tickets[i] == 0 && defers_credit(legs_[i].way) &&
            positions[i] > 0) {
          legs_[i].way.credit_unfenced(positions[i] - 1);
        }
        const bool holds = hand.tickets[i] < legs_[i].chunks;
        const Cause cause = holds && worried ? obstacle(ex, legs_[i]) : Cause::kNone;
        hand.ready[i] = holds && legs_[i].way.is_ready(positions[i] + hand.tickets[i]);
        if (cause != Cause::kNone && !hand.ready[i]) {
          ok = report(ex.context, legs_[i], item_of(legs_[i], hand.tickets[i]), cause, {});
        }
        finished = finished && !holds && hand.tickets[i] != kUndrawn;
      });
      if (ex.all(finished)) {
        return true;
      }
      bool moved = false;
      CROSSDOCK_NO_UNROLL
      for (int i = 0; i < leg_count_; ++i) {
        if (hand.ready[i]) {
          ok = move(ex, legs_[i], positions[i], hand.tickets[i]) && ok;
          moved = true;
        }
      }
      if (!ex.all(ok)) {
        return false;
      }
      worried = !moved && backoff.pause();
    }
  }

  // One thread, once for each leg, after all parties have ended.
  CROSSDOCK_SHARED void leave(int i, uint64_t position, bool failed) const {
    const Leg& leg = legs_[i];
    Progress& progress = *leg.progress;
    progress.next_ticket = 0;
    progress.parties_done = 0;
    if (failed) {
      store_word(progress.failed, 1);
      return;
    }
    add_relaxed(progress.peer_bytes_sent, leg.way.sends() ? leg.bytes : 0);
    store_word(progress.sequence, position + leg.chunks);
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

  // A launch leaves its last credit to the next, because the boundary between the two saves it a fence.
  static constexpr bool defers_credit(const Way& way) { return !way.sends() && !way.is_far(); }

  [[nodiscard]] CROSSDOCK_SHARED const Item& item_of(const Leg& leg, uint32_t ticket) const {
    const Item* item = items_ + leg.first_item;
    while (item->end_chunk <= ticket) {
      ++item;
    }
    return *item;
  }

  template <class Executor>
  CROSSDOCK_SHARED static Cause obstacle(Executor& ex, const Leg& leg) {
    const Cause cause = load_word(leg.progress->failed) != 0 ? Cause::kAborted : leg.way.obstacle();
    return cause == Cause::kNone && ex.now() - ex.started > ex.context.timeout_ns ? Cause::kTimeout : cause;
  }

  // Returns false. Both ways of a link have one status page, which the first to fail takes.
  CROSSDOCK_SHARED_COLD static bool report(const Context& context, const Leg& leg, const Item& item,
                                           Cause cause, Envelope found) {
    store_word(leg.progress->failed, 1);
    if (replace_if(leg.way.link_failed(), 0, 1) == 0) {
      Fault& fault = leg.way.status().fault;
      fault.cause = cause;
      fault.peer = leg.way.peer();
      fault.timeout_ns = context.timeout_ns;
      fault.mail = {leg.way.sends() ? Mail::Kind::kSend : Mail::Kind::kRecv, true, item.envelope, found};
      store_flag(leg.way.status().faulted, 1);
    }
    return false;
  }

  // Returns false on one lane if the ranks disagree.
  template <class Executor>
  CROSSDOCK_SHARED bool move(Executor& ex, const Leg& leg, uint64_t first, uint32_t& held) const {
    const Way& way = leg.way;
    const uint32_t ticket = held;
    const Item& item = item_of(leg, ticket);
    const Piece piece = way.piece(item.span, ticket - item.first_chunk);
    // The last lane fetches these while the first starts the copy.
    const bool fetches = ex.lane() == ex.width() - 1;
    const uint32_t next = fetches && ticket + 1 < leg.chunks ? draw(leg) : leg.chunks;
    const Envelope found = fetches && !way.sends() ? way.envelope(first + ticket) : item.envelope;
    way.copy(ex, first + ticket, piece);
    if (!ex.all(found == item.envelope)) {
      return found == item.envelope || report(ex.context, leg, item, Cause::kMismatch, found);
    }
    if (!defers_credit(way) || ticket + 1 < leg.chunks) {
      way.answer(ex, first + ticket, item.envelope, piece.bytes);
    }
    if (fetches) {
      held = next;
    }
    return true;
  }

  const Leg* legs_;
  int leg_count_;
  const Item* items_;
};

}  // namespace crossdock
