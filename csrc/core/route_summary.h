#pragma once

#include "core/portable.h"
#include "core/roster.h"

namespace crossdock {

// What the ranks' counts say about one dispatch. All ranks see the same reason to refuse it, if there is one.
struct RouteSummary {
  int64_t rows = 0;  // that this rank needs room for: in all, or for its fullest expert
  int32_t most_tokens = 0;

  // The first rank with an id out of range.
  int32_t bad_rank = -1;
  int32_t bad_token = 0;
  int32_t bad_slot = 0;
  int64_t bad_id = 0;
  int32_t experts = 0;

  // Of the ranks whose rows do not fit, the one that has most.
  int32_t full_rank = -1;
  int32_t needed = 0;
  int32_t capacity = 0;

  [[nodiscard]] constexpr bool is_refused() const { return bad_rank >= 0 || full_rank >= 0; }

  [[nodiscard]] Error refusal(const Roster& roster) const {
    if (bad_rank >= 0) {
      return roster.error(text("topk_ids[", bad_token, ", ", bad_slot, "] is ", bad_id, " on ",
                               roster.describe({bad_rank}), ", but an id is -1 or from 0 to ", experts - 1),
                          {bad_rank});
    }
    return roster.error(text("a dispatch needs a capacity of ", needed, " on ", roster.describe({full_rank}),
                             ", but was given ", capacity),
                        {full_rank});
  }
};

}  // namespace crossdock
