#include "algorithms/job.h"

namespace crossdock {

Job choose_algorithm(const Geometry& geometry, const Operation& operation, Reduction reduction) {
  const Kind kind = operation.signature.kind;
  const int ranks = geometry.ranks();
  const uint32_t limit = geometry.layout.direct_bytes();
  const uint64_t bytes = greater(longest(operation.sent, ranks), longest(operation.received, ranks));
  // One hop sends every peer the whole of an all_reduce, which is free only while latency rules.
  constexpr uint64_t kOneHopBytes = 128 * kKiB;
  const bool one_hop = bytes <= limit && (ranks <= 2 || bytes * ranks <= kOneHopBytes);
  if (kind == Kind::kAllReduce && !one_hop && 2 * Direct::slice_of(bytes, ranks) <= limit) {
    return Direct(geometry, bytes, reduction);
  }
  if (kind == Kind::kAllReduce ? one_hop : bytes <= limit) {
    return Direct(geometry, operation, reduction, limit);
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
