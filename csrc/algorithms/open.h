// Passes over an open plan: one that has a ledger, from which they learn on the device how many tokens there
// are. They also see to padding and scales. As jobs of their own, they do not slow the plain ones.
#pragma once

#include "algorithms/admission.h"
#include "algorithms/pipeline.h"
#include "algorithms/spreading.h"

namespace crossdock {

struct OpenJob {};

template <class Job>
inline constexpr bool kIsOpen = std::is_base_of_v<OpenJob, Job>;

// Tasks: the pass's own, and then its chores, which need nothing of the peers.
template <class Pass, bool kScaled = false>
class Open : public Pass, public OpenJob {
 public:
  Open(const Geometry& geometry, const Pass::Arguments& arguments)
      : Pass(geometry, arguments), guess_(guess_tasks(geometry, arguments.plan)) {}

  // Only a guess, for the size of a launch.
  [[nodiscard]] constexpr uint32_t tasks() const { return guess_; }

  // Runs tasks from `ticket` on, and leaves there the first that is none. The job has `end` of them.
  template <class Executor>
  CROSSDOCK_SHARED bool run_all(Executor& ex, uint32_t& ticket, uint32_t& end) const {
    const Reach reach = recorded_reach();
    end = this->pipeline_.open_tickets(reach.chunks);
    if (!move_rows(ex, ticket, 0, end, reach)) {
      return false;
    }
    do_chores(ex, ticket, end, reach);
    return true;
  }

 protected:
  [[nodiscard]] CROSSDOCK_SHARED Reach recorded_reach() const {
    const RouteSummary& summary = *this->a_.plan.ledger.summary;
    return this->chunks_.reach(summary.is_refused() ? 0 : summary.most_tokens, summary.is_refused());
  }

  // The pass's tickets begin at `first`. This runs those below `end`.
  template <class Executor>
  CROSSDOCK_SHARED bool move_rows(Executor& ex, uint32_t& ticket, uint32_t first, uint32_t end,
                                  Reach reach) const {
    for (; ticket < end; ticket = ex.claim()) {
      const Task task = this->pipeline_.open_task(ticket - first, reach.chunks);
      if (task.chunk < reach.chunks && !this->template perform<kScaled, /*kOpen=*/true>(ex, task, reach)) {
        return false;
      }
    }
    return true;
  }

  // Their tickets begin at `end`, which this moves past them.
  template <class Executor>
  CROSSDOCK_SHARED void do_chores(Executor& ex, uint32_t& ticket, uint32_t& end, Reach reach) const {
    const uint32_t first = end;
    for (end += this->chores(ex.rank(), reach.refused); ticket < end; ticket = ex.claim()) {
      this->do_chore(ex, ticket - first, reach.refused);
    }
  }

 private:
  [[nodiscard]] uint32_t guess_tasks(const Geometry& geometry, const Plan& plan) const {
    const int tokens = greater(plan.tokens, ceil_div(plan.rows, plan.top_k * geometry.ranks()));
    return this->pipeline_.open_tickets(this->chunks_.reach(lesser(tokens, plan.most_tokens)).chunks) +
           this->chores(0, /*refused=*/false);
  }

  uint32_t guess_;
};

// An open dispatch that may begin with its route, so that one launch does both.
//
// On one host the two overlap. A rank publishes its first chunks as soon as it has counted, and rows move
// while the ranks tell each other whether they fit. A rank whose rows do not fit only returns the credits.
template <class Router, class Pass>
class Routed : public Open<Pass> {
 public:
  // `route` is null if that has run already.
  Routed(const Geometry& geometry, const Spreading::Arguments& arguments, const Counting::Arguments* route)
      : Routed(geometry, arguments,
               Router(geometry, route != nullptr ? *route : Counting::Arguments{arguments.plan}),
               route != nullptr) {}

  [[nodiscard]] constexpr uint32_t tasks() const { return route_tasks_ + Open<Pass>::tasks(); }

  template <class Executor>
  CROSSDOCK_SHARED bool run_all(Executor& ex, uint32_t& ticket, uint32_t& end) const {
    for (; ticket < route_tasks_; ticket = ex.claim()) {
      if (!route(ex, ticket)) {
        return false;
      }
    }
    // The head, and then the rest, with one copy of the code.
    Reach reach{INT32_MAX, own_chunks_};
    end = route_tasks_ + this->pipeline_.head_tickets(own_chunks_);
    CROSSDOCK_NO_UNROLL
    for (bool placed = false; !placed;) {
      placed = ticket >= end;
      if (!await_route(ex, placed)) {
        return false;
      }
      if (placed) {
        reach = kOverlaps && route_tasks_ > 0 ? own_reach() : this->recorded_reach();
        end = route_tasks_ + this->pipeline_.open_tickets(reach.chunks);
      }
      if (!this->move_rows(ex, ticket, route_tasks_, end, reach)) {
        return false;
      }
    }
    this->do_chores(ex, ticket, end, reach);
    return true;
  }

  // What a failed launch zeroes, so that no later kernel takes garbage for a number of rows.
  template <class Visit>
  CROSSDOCK_SHARED void for_each_count(const Context& context, Visit visit) const {
    const Counting::Arguments& route = router_.arguments();
    for (int i = 0; route_tasks_ > 0 && i < route.plan.placement.count(context.rank); ++i) {
      visit(route.offsets[i]);
      visit(route.counts[i]);
    }
    for (int owner = 0; owner <= route.plan.placement.ranks; ++owner) {
      visit(route.plan.ledger.first_entries[owner]);
    }
  }

 private:
  // Across hosts the tallies may take most of a window, so they share their slots with the rows.
  static constexpr bool kOverlaps = !kIsFar<Router>;
  // What the last task of a route adds to the count of those that have ended.
  static constexpr uint32_t kPlaced = 1 << 16;

  Routed(const Geometry& geometry, const Spreading::Arguments& arguments, const Router& router, bool routes)
      : Open<Pass>(beside(geometry, router), arguments),
        router_(router),
        route_tasks_(routes ? router.tasks() : 0),
        own_chunks_(kOverlaps && routes ? this->chunks_.reach(arguments.plan.tokens).chunks : 0) {}

  static Geometry beside(Geometry geometry, const Router& router) {
    if constexpr (kOverlaps) {
      geometry.layout.reserve(router.window_bytes());
    }
    return geometry;
  }

  template <class Executor>
  CROSSDOCK_SHARED bool route(Executor& ex, uint32_t ticket) const {
    const bool places = ticket + 1 == route_tasks_;
    auto admitted = [&] { return !places || admit<kIsFar<Router>>(ex, router_.arguments()); };
    if (!router_.run(ex, ticket) || (!kOverlaps && !admitted())) {
      return false;
    }
    ex.sync();
    // The tasks that count a block have counted themselves.
    if (ex.lane() == 0 && static_cast<int>(ticket) >= router_.arguments().prefixes.blocks) {
      add_ordered(ex.context.progress->route_tasks_done, places ? kPlaced : 1);
    }
    return !kOverlaps || admitted();
  }

  // Waits for all of its tasks, or for all but the one that places.
  template <class Executor>
  CROSSDOCK_SHARED bool await_route(Executor& ex, bool placed) const {
    return await_all(ex, {ex.rank(), route_tasks_ > 0 ? 1 : 0}, [&](int /*self*/) {
      const uint32_t done = load_flag(ex.context.progress->route_tasks_done);
      return done % kPlaced == route_tasks_ - 1 && (!placed || done >= kPlaced);
    });
  }

  // Before the ranks have told each other whether their rows fit.
  [[nodiscard]] CROSSDOCK_SHARED Reach own_reach() const {
    const RouteSummary& summary = *this->a_.plan.ledger.summary;
    return this->chunks_.reach(summary.most_tokens, summary.rows > router_.arguments().seating.capacity);
  }

  Router router_;
  uint32_t route_tasks_;
  uint32_t own_chunks_;  // that can be published before the other ranks' counts are known
};

}  // namespace crossdock
