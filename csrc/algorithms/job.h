#pragma once

#include <variant>

#include "algorithms/all_reduce.h"
#include "algorithms/bundle.h"
#include "algorithms/combine.h"
#include "algorithms/direct.h"
#include "algorithms/dispatch.h"
#include "algorithms/exchange.h"
#include "algorithms/far_broadcast.h"
#include "algorithms/far_combine.h"
#include "algorithms/far_dispatch.h"
#include "algorithms/far_exchange.h"
#include "algorithms/far_reduce.h"
#include "algorithms/far_route.h"
#include "algorithms/far_share.h"
#include "algorithms/open.h"
#include "algorithms/route.h"
#include "algorithms/share.h"

namespace crossdock {

using Job =
    std::variant<Direct, Bundle, Exchange, Share, AllReduce, Route, Dispatch, ScaledDispatch, Combine,
                 FarExchange, FarShare, FarBroadcast, FarReduce, FarRoute, FarDispatch, FarScaledDispatch,
                 FarCombine, Routed<Route, Dispatch>, Open<ScaledDispatch, true>, Open<Combine>,
                 Routed<FarRoute, FarDispatch>, Open<FarDispatch, true>, Open<FarCombine>>;

// Picks a collective's algorithm by its longest message. All ranks see the same one, except in an
// all_to_all, whose two algorithms work together.
Job choose_algorithm(const Geometry& geometry, const Operation& operation, Reduction reduction);

Job route_job(const Geometry& geometry, const Counting::Arguments& arguments);
// `scaled`: by the arguments' scaling.
Job dispatch_job(const Geometry& geometry, const Spreading::Arguments& arguments, bool scaled = false);
// For an open plan: both in one job. `route` is null if that has run already.
Job routed_job(const Geometry& geometry, const Spreading::Arguments& arguments,
               const Counting::Arguments* route);
Job combine_job(const Geometry& geometry, const Summing::Arguments& arguments);

}  // namespace crossdock
