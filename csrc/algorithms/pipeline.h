#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <stdexcept>

#include "core/divisor.h"

namespace crossdock {

struct Task {
  int stage;
  uint32_t chunk;
  int index;  // among the stage's tasks for this chunk
};

// Numbers the tasks of an operation whose chunks pass through stages. In each step, each stage works
// on one chunk, `lag` chunks behind the stage before it. That must be less than the depth of the
// lanes between them, so that the credit that a task needs comes from an earlier task.
template <int kStages>
class Pipeline {
 public:
  using Widths = std::array<uint32_t, kStages>;

  Pipeline() = default;
  // `widths`: each stage's tasks per chunk.
  Pipeline(uint64_t chunks, uint32_t lag, const Widths& widths) : Pipeline(chunks, lag, lag, widths) {}

  // The last stage has a lag of its own, which only operator[] knows of.
  Pipeline(uint64_t chunks, uint32_t lag, uint32_t last_lag, const Widths& widths)
      : widths_(widths), chunks_(static_cast<uint32_t>(chunks)), lag_(lesser(lag, chunks_)) {
    std::array<uint64_t, kRuns + 1> bounds{};
    bounds[kStages] = chunks;
    for (int stage = 1; stage < kStages; ++stage) {
      behind_[stage] = behind_[stage - 1] + (stage + 1 < kStages ? lag_ : lesser(last_lag, chunks_));
      bounds[stage] = behind_[stage];
      bounds[kStages + stage] = behind_[stage] + chunks;
    }
    std::ranges::sort(bounds);
    uint64_t tasks = 0;
    for (int run = 0; run < kRuns; ++run) {
      uint32_t width = 0;
      for (uint64_t stage = 0; stage < kStages; ++stage) {
        width += bounds[run] - behind_[stage] < chunks ? widths[stage] : 0;
      }
      runs_[run] = {static_cast<uint32_t>(tasks), static_cast<uint32_t>(bounds[run]),
                    Divisor(greater(width, 1))};
      tasks += (bounds[run + 1] - bounds[run]) * width;
    }
    if (tasks > INT32_MAX) {
      throw std::invalid_argument("this operation is too large; raise CROSSDOCK_WINDOW_SIZE");
    }
    tasks_ = static_cast<uint32_t>(tasks);
    open_widths_ = {Divisor(greater(widths.front(), 1)), Divisor(std::reduce(widths.begin(), widths.end())),
                    Divisor(greater(widths.back(), 1))};
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return tasks_; }
  [[nodiscard]] constexpr uint32_t chunks() const { return chunks_; }

  CROSSDOCK_SHARED Task operator[](uint32_t ticket) const {
    int passed = 0;
    CROSSDOCK_UNROLL
    for (int run = 1; run < kRuns; ++run) {
      passed += ticket >= runs_[run].first_ticket ? 1 : 0;
    }
    const Run& run = runs_[passed];
    const uint32_t step = run.first_step + ((ticket - run.first_ticket) / run.width);
    uint32_t index = (ticket - run.first_ticket) % run.width;
    Task task{};
    CROSSDOCK_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      // Both subtractions wrap round to numbers too large to match.
      const uint32_t chunk = step - (stage > 0 ? behind_[stage] : 0);
      if (chunk < chunks_) {
        if (index < widths_[stage]) {
          task = {stage, chunk, static_cast<int>(index)};
        }
        index -= widths_[stage];
      }
    }
    return task;
  }

  // Where only the device knows the number of chunks, tickets come in three runs: the head, which has only
  // the first stage and is numbered alike for any number of chunks; a body with all stages; and a tail with
  // only the last. With more than two stages, some name a chunk that is not below `chunks`.
  [[nodiscard]] constexpr uint32_t head_tickets(uint32_t chunks) const {
    return lesser(lag_, chunks) * widths_.front();
  }

  [[nodiscard]] constexpr uint32_t open_tickets(uint32_t chunks) const {
    return first_of_tail(chunks) + (lesser(lag_, chunks) * widths_.back());
  }

  [[nodiscard]] CROSSDOCK_SHARED Task open_task(uint32_t ticket, uint32_t chunks) const {
    const uint32_t lag = lesser(lag_, chunks);
    const bool in_tail = ticket >= first_of_tail(chunks);
    const int run = in_tail ? 2 : (ticket >= head_tickets(chunks) ? 1 : 0);
    ticket -= in_tail ? first_of_tail(chunks) : run * head_tickets(chunks);
    Task task{in_tail ? kStages - 1 : 0, (in_tail ? chunks - lag : run * lag) + (ticket / open_widths_[run]),
              static_cast<int>(ticket % open_widths_[run])};
    CROSSDOCK_UNROLL
    for (int stage = 0; stage + 1 < kStages; ++stage) {
      if (const auto width = static_cast<int>(widths_[stage]); task.stage == stage && task.index >= width) {
        task = {stage + 1, task.chunk - lag, task.index - width};
      }
    }
    return task;
  }

 private:
  // Steps in which the same stages are active.
  struct Run {
    uint32_t first_ticket;
    uint32_t first_step;
    Divisor width;
  };
  static constexpr int kRuns = (2 * kStages) - 1;

  [[nodiscard]] constexpr uint32_t first_of_tail(uint32_t chunks) const {
    const uint32_t lag = lesser(lag_, chunks);
    return head_tickets(chunks) + ((chunks + ((kStages - 2) * lag) - lag) * open_widths_[1].value());
  }

  Widths widths_{};
  std::array<uint32_t, kStages> behind_{};  // chunks, from the first stage
  uint32_t chunks_ = 0;
  uint32_t lag_ = 0;
  uint32_t tasks_ = 0;
  std::array<Run, kRuns> runs_{};
  std::array<Divisor, 3> open_widths_{};
};

}  // namespace crossdock
