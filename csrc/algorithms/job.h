#pragma once

#include <variant>

#include "algorithms/all_reduce.h"
#include "algorithms/combine.h"
#include "algorithms/direct.h"
#include "algorithms/dispatch.h"
#include "algorithms/exchange.h"
#include "algorithms/route.h"
#include "algorithms/share.h"

namespace crossdock {

using Job = std::variant<Direct, Exchange, Share, AllReduce, Route, Dispatch, ScaledDispatch, Combine>;

// Picks a collective's algorithm by its longest message. All ranks see the same one, except in an
// all_to_all, whose two algorithms work together.
Job choose_algorithm(const Geometry& geometry, const Operation& operation, Reduction reduction);

}  // namespace crossdock
