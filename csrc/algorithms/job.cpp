#include "algorithms/job.h"

namespace crossdock {

Job choose_algorithm(const Geometry& geometry, const Operation& operation, Reduction reduction) {
  const Kind kind = operation.signature.kind;
  const bool shares = kind == Kind::kAllGather || kind == Kind::kBroadcast;
  if (geometry.atlas != nullptr) {
    if (!reduction.is_copy()) {
      return FarReduce(geometry, operation, reduction);
    }
    if (kind == Kind::kBroadcast) {
      return FarBroadcast(geometry, operation);
    }
    return shares ? Job(FarShare(geometry, operation)) : Job(FarExchange(geometry, operation));
  }
  const int ranks = geometry.ranks();
  const uint32_t limit = geometry.layout.direct_bytes();
  const uint64_t bytes = greater(longest(operation.sent, ranks), longest(operation.received, ranks));
  if (Direct::takes_one_hop(geometry, kind, bytes)) {
    return Direct(geometry, operation, reduction, limit);
  }
  if (kind == Kind::kAllReduce && 2 * Direct::slice_of(bytes, ranks) <= limit) {
    return Direct(geometry, bytes, reduction);
  }
  // A root reduces everything itself only while that is a few tasks for each of its executors.
  const bool spreads = kind == Kind::kReduce && ranks > 2 &&
                       bytes * ranks > uint64_t{3} * geometry.executors * geometry.ring.slot;
  if (kind == Kind::kAllReduce || spreads) {
    return AllReduce(geometry, operation, reduction);
  }
  return shares ? Job(Share(geometry, operation))
                : Job(Exchange(geometry, operation, reduction, kind == Kind::kAllToAll ? limit : 0));
}

Job route_job(const Geometry& geometry, const Counting::Arguments& arguments) {
  return geometry.atlas != nullptr ? Job(FarRoute(geometry, arguments)) : Job(Route(geometry, arguments));
}

Job routed_job(const Geometry& geometry, const Spreading::Arguments& arguments,
               const Counting::Arguments* route) {
  return geometry.atlas != nullptr ? Job(Routed<FarRoute, FarDispatch>(geometry, arguments, route))
                                   : Job(Routed<Route, Dispatch>(geometry, arguments, route));
}

Job dispatch_job(const Geometry& geometry, const Spreading::Arguments& arguments, bool scaled) {
  const bool far = geometry.atlas != nullptr;
  if (arguments.plan.is_open() && !scaled) {
    return routed_job(geometry, arguments, nullptr);
  }
  if (arguments.plan.is_open()) {
    return far ? Job(Open<FarDispatch, true>(geometry, arguments))
               : Job(Open<ScaledDispatch, true>(geometry, arguments));
  }
  if (far) {
    return scaled ? Job(FarScaledDispatch(geometry, arguments)) : Job(FarDispatch(geometry, arguments));
  }
  return scaled ? Job(ScaledDispatch(geometry, arguments)) : Job(Dispatch(geometry, arguments));
}

Job combine_job(const Geometry& geometry, const Summing::Arguments& arguments) {
  const bool far = geometry.atlas != nullptr;
  if (arguments.plan.is_open()) {
    return far ? Job(Open<FarCombine>(geometry, arguments)) : Job(Open<Combine>(geometry, arguments));
  }
  return far ? Job(FarCombine(geometry, arguments)) : Job(Combine(geometry, arguments));
}

}  // namespace crossdock
