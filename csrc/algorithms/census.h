#pragma once

#include "algorithms/plan.h"
#include "core/atomics.h"

namespace crossdock {

// Where a rank's tokens go. It skips an id that is out of range, which is for the dispatch to report.
struct Census {
  Placement placement;
  Ids ids;
  int top_k;
  int32_t* per_rank;
  int32_t* per_expert;
  bool* in_rank;  // [tokens][ranks]

  // Before any token is counted.
  CROSSDOCK_SHARED void clear(int lane, int width) const {
    for (int key = lane; key < placement.ranks + placement.experts; key += width) {
      (key < placement.ranks ? per_rank[key] : per_expert[key - placement.ranks]) = 0;
    }
  }

  CROSSDOCK_SHARED void operator()(int64_t token) const {
    bool* goes_to = in_rank + (token * placement.ranks);
    for (int rank = 0; rank < placement.ranks; ++rank) {
      goes_to[rank] = false;
    }
    for (int slot = 0; slot < top_k; ++slot) {
      if (const int64_t id = ids.get((token * top_k) + slot); id >= 0 && id < placement.experts) {
        const int rank = placement.rank_of(static_cast<int>(id));
        count(per_expert[id]);
        if (!goes_to[rank]) {
          goes_to[rank] = true;
          count(per_rank[rank]);
        }
      }
    }
  }

 private:
  // On the host one thread takes all tokens.
  CROSSDOCK_SHARED static void count(int32_t& counter) {
#ifdef __CUDA_ARCH__
    add_relaxed(counter, 1);
#else
    ++counter;
#endif
  }
};

}  // namespace crossdock
