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
  Open(const Geometry& geometry, const typename Pass::Arguments& arguments)
      : Pass(geometry, arguments), guess_(guess_tasks(geometry, arguments.plan)) {}

  // Only a guess, for the size of a launch.
  [[nodiscard]] constexpr uint32_t tasks() const { return guess_; }

  // Runs tasks from `ticket` on, and leaves there the first that is none. The job has `end` of them, of which
  // this pass's begin at `first`.
  template <class Executor>
  CROSSDOCK_SHARED bool run_all(Executor& ex, uint32_t& ticket, uint32_t& end, uint32_t first = 0) const {
    const RouteSummary& summary = *this->a_.plan.ledger.summary;
    const bool refused = summary.is_refused();
    const Reach reach = this->chunks_.reach(summary.most_tokens);
    const uint32_t first_chore = first + this->pipeline_.open_tickets(reach.chunks);
    end = first_chore + this->chores(ex.rank(), refused);
    for (; ticket < first_chore; ticket = ex.claim()) {
      const Task task = this->pipeline_.open_task(ticket - first, reach.chunks);
      if (task.chunk < reach.chunks && !this->template perform<kScaled, /*kOpen=*/true>(ex, task, reach)) {
        return false;
      }
    }
    for (; ticket < end; ticket = ex.claim()) {
      this->do_chore(ex, ticket - first_chore);
    }
    return true;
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
template <class Router, class Pass>
class Routed : public Open<Pass> {
 public:
  // `route` is null if that has run already.
  Routed(const Geometry& geometry, const Spreading::Arguments& arguments, const Counting::Arguments* route)
      : Open<Pass>(geometry, arguments),
        router_(geometry, route != nullptr ? *route : Counting::Arguments{arguments.plan}),
        route_tasks_(route != nullptr ? router_.tasks() : 0) {}

  [[nodiscard]] constexpr uint32_t tasks() const { return route_tasks_ + Open<Pass>::tasks(); }

  template <class Executor>
  CROSSDOCK_SHARED bool run_all(Executor& ex, uint32_t& ticket, uint32_t& end) const {
    uint32_t& done = ex.context.progress->blocks_counted;
    for (; ticket < route_tasks_; ticket = ex.claim()) {
      if (!router_.run(ex, ticket) ||
          (ticket + 1 == route_tasks_ && !admit<kIsFar<Router>>(ex, router_.arguments()))) {
        return false;
      }
      ex.sync();
      // The tasks that count a block have counted themselves.
      if (ex.lane() == 0 && static_cast<int>(ticket) >= router_.arguments().prefixes.blocks) {
        add_ordered(done, 1);
      }
    }
    return await_all(ex, {ex.rank(), route_tasks_ > 0 ? 1 : 0},
                     [&](int /*self*/) { return load_flag(done) == route_tasks_; }) &&
           Open<Pass>::run_all(ex, ticket, end, route_tasks_);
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
  Router router_;
  uint32_t route_tasks_;
};

}  // namespace crossdock
