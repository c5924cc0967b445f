#include "algorithms/job.h"

namespace crossdock {

Job choose_algorithm(const Geometry& geometry, const Operation& operation, Reduction reduction) {
  const Kind kind = operation.signature.kind;
  const int ranks = geometry.ranks();
  const uint32_t limit = geometry.layout.direct_bytes();
  if (greater(longest(operation.sent, ranks), longest(operation.received, ranks)) <= limit) {
    return Direct(operation, ranks, reduction, limit, geometry.direct_executors);
  }
  switch (kind) {
    case Kind::kAllReduce:
      return AllReduce(geometry, operation, reduction);
    case Kind::kAllGather:
    case Kind::kBroadcast:
      return Share(geometry, operation);
    default:
      return Exchange(geometry, operation, reduction, kind == Kind::kAllToAll ? limit : 0);
  }
}

}  // namespace crossdock
