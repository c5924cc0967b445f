#pragma once

#include <array>
#include <stdexcept>

#include "algorithms/geometry.h"

namespace crossdock {

struct Task {
  int stage;
  uint32_t chunk;
  int index;  // among the stage's tasks for this chunk
};

// Numbers the tasks of an operation whose chunks pass through stages. Each stage runs `lag` chunks
// behind the one before it. That is less than the depth of the lanes between them, so the credit
// that a task needs comes from an earlier task.
template <int kStages>
class Pipeline {
 public:
  using Widths = std::array<uint32_t, kStages>;

  Pipeline() = default;
  // `widths`: each stage's tasks per chunk.
  Pipeline(const Geometry& geometry, uint64_t chunks, uint32_t depth, const Widths& widths)
      : widths_(widths),
        chunks_(static_cast<uint32_t>(chunks)),
        lag_(chunks <= depth ? chunks_ : depth * geometry.lag_percent / 100) {
    uint64_t tasks = 0;
    for (const uint32_t width : widths) {
      tasks += chunks * width;
    }
    if (tasks > INT32_MAX) {
      throw std::invalid_argument("this operation is too large; raise CROSSDOCK_WINDOW_SIZE");
    }
    tasks_ = static_cast<uint32_t>(tasks);
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return tasks_; }
  [[nodiscard]] constexpr uint32_t chunks() const { return chunks_; }

  CROSSDOCK_SHARED Task operator[](uint32_t ticket) const {
    // Skip whole runs of steps in which the same stages are active.
    uint32_t step = 0;
    for (;;) {
      const Run run = run_from(step);
      if (ticket < run.steps * run.width) {
        return in_step(step + (ticket / run.width), ticket % run.width);
      }
      ticket -= run.steps * run.width;
      step += run.steps;
    }
  }

 private:
  struct Run {
    uint32_t steps;
    uint32_t width;
  };

  [[nodiscard]] CROSSDOCK_SHARED Run run_from(uint32_t step) const {
    Run run{.steps = UINT32_MAX, .width = 0};
    CROSSDOCK_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      const uint32_t begin = stage * lag_;
      if (step < begin) {
        run.steps = lesser(run.steps, begin - step);
      } else if (step < begin + chunks_) {
        run.steps = lesser(run.steps, begin + chunks_ - step);
        run.width += widths_[stage];
      }
    }
    return run;
  }

  [[nodiscard]] CROSSDOCK_SHARED Task in_step(uint32_t step, uint32_t index) const {
    Task task{};
    CROSSDOCK_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      // Both subtractions wrap round to numbers too large to match.
      const uint32_t chunk = step - (stage * lag_);
      if (chunk < chunks_) {
        if (index < widths_[stage]) {
          task = {stage, chunk, static_cast<int>(index)};
        }
        index -= widths_[stage];
      }
    }
    return task;
  }

  Widths widths_{};
  uint32_t chunks_ = 0;
  uint32_t lag_ = 0;
  uint32_t tasks_ = 0;
};

}  // namespace crossdock
