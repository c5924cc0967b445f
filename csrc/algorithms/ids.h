// Work on top-k ids that needs no peer, for layouts with one row per token and rank. Rows are independent.
#pragma once

#include <variant>

#include "algorithms/plan.h"
#include "core/atomics.h"

namespace crossdock {

// [rows][top_k], of int32 or int64.
struct Ids {
  void* data;
  bool wide;
  int top_k;

  [[nodiscard]] CROSSDOCK_SHARED int64_t get(int64_t row, int slot) const {
    return read_id(data, wide, (row * top_k) + slot);
  }

  CROSSDOCK_SHARED void set(int64_t row, int slot, int32_t id) const {
    const int64_t at = (row * top_k) + slot;
    if (wide) {
      static_cast<int64_t*>(data)[at] = id;
    } else {
      static_cast<int32_t*>(data)[at] = id;
    }
  }
};

// Where a rank's tokens go. It skips an id that is out of range, which is for the dispatch to report.
struct Census {
  Placement placement;
  Ids ids;
  int32_t* per_rank;    // zero at first
  int32_t* per_expert;  // likewise
  bool* in_rank;        // [tokens][ranks]

  CROSSDOCK_SHARED void operator()(int64_t token) const {
    bool* goes_to = in_rank + (token * placement.ranks);
    for (int rank = 0; rank < placement.ranks; ++rank) {
      goes_to[rank] = false;
    }
    for (int slot = 0; slot < ids.top_k; ++slot) {
      if (const int64_t id = ids.get(token, slot); id >= 0 && id < placement.experts) {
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

// Numbers the ids that came with each row from this rank's first expert. Other ranks' slots, and rows that
// are not in use, get -1 and no weight.
struct Localising {
  int first_expert;
  int experts;
  const int32_t* rows_in_use;
  const int32_t* words;  // for each row, its ids, and then its weights if there are any
  int64_t row_stride;
  int64_t word_stride;
  Ids ids;
  float* weights;  // [rows][top_k], optional

  CROSSDOCK_SHARED void operator()(int64_t row) const {
    auto word = [&](int i) { return words[(row * row_stride) + (i * word_stride)]; };
    for (int slot = 0; slot < ids.top_k; ++slot) {
      const int32_t id = row < *rows_in_use ? word(slot) : -1;
      const bool is_here = id >= first_expert && id < first_expert + experts;
      ids.set(row, slot, is_here ? id - first_expert : -1);
      if (weights != nullptr) {
        weights[(row * ids.top_k) + slot] = std::bit_cast<float>(is_here ? word(ids.top_k + slot) : 0);
      }
    }
  }
};

using IdWork = std::variant<Census, Localising>;

}  // namespace crossdock
