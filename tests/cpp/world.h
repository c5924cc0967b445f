// Ranks as threads, on windows in one allocation, with tiny slots so that every lane wraps.
#pragma once

#include <catch2/catch.hpp>
#include <future>
#include <list>

#include "algorithms/engine.h"
#include "algorithms/run.h"
#include "team.h"

namespace crossdock::test {

struct Setup {
  int ranks;
  uint32_t depth = 3;
  int teams = 1;
  int lanes = 1;
  uint64_t first_sequence = 0;
};

inline std::ostream& operator<<(std::ostream& out, const Setup& s) {
  return out << s.ranks << " ranks, depth " << s.depth << ", " << s.teams << " teams of " << s.lanes;
}

inline std::vector<Setup> setups() {
  return {{.ranks = 1},
          {.ranks = 2, .depth = 1, .first_sequence = (uint64_t{1} << 32) - 3},
          {.ranks = 3, .depth = 1, .teams = 3},
          {.ranks = 3, .depth = 4, .teams = 2, .lanes = 4},
          {.ranks = 5, .depth = 2, .lanes = 2, .first_sequence = UINT64_MAX - 3},
          {.ranks = 8, .depth = 64, .teams = 2}};
}

// Runs `body(rank)` on a thread for each rank. Catch2's assertions are not thread safe, so ranks throw.
template <class Body>
void on_threads(int ranks, Body body) {
  std::vector<std::future<void>> results;
  results.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    results.push_back(std::async(std::launch::async, body, rank));
  }
  for (auto& result : results) {
    REQUIRE_NOTHROW(result.get());
  }
}

inline void expect(bool holds, const char* what) {
  if (!holds) {
    throw std::logic_error(what);
  }
}

class World {
 public:
  explicit World(const Setup& setup)
      : setup_(setup),
        geometry_{.layout = Layout(kMinWindowBytes, setup.ranks, 256),
                  .widest_row = 1024,
                  .smallest_piece = 128,
                  .ring = {.slot = 512, .held = kMiB, .lead = 4 * kKiB},
                  .inboxes = {.slot = 256, .held = kMiB, .lead = 4 * kKiB},
                  .max_depth = setup.depth,
                  .executors = 4,
                  .direct_executors = 2},
        windows_(kMinWindowBytes * setup.ranks),
        progress_(setup.ranks),
        status_(setup.ranks) {
    for (Progress& progress : progress_) {
      progress.sequence = setup.first_sequence;
    }
  }

  [[nodiscard]] const Geometry& geometry() const { return geometry_; }
  [[nodiscard]] Status& status(int rank) { return status_[rank]; }
  [[nodiscard]] Progress& progress(int rank) { return progress_[rank]; }

  // Returns false if the operation failed.
  bool run(int rank, const Operation& operation, const Job& job,
           std::chrono::nanoseconds timeout = std::chrono::seconds(60)) {
    const Context context =
        make_context({windows_.data(), &progress_[rank], &status_[rank], geometry_.layout, rank}, operation,
                     timeout, ++launches_, Ending::kReport);
    const Entry entry = enter(context);
    if (entry.admitted) {
      std::list<TeamState> teams;
      std::vector<std::jthread> lanes;
      for (int team = 0; team < setup_.teams; ++team) {
        TeamState& state = teams.emplace_back(setup_.lanes);
        for (int lane = 0; lane < setup_.lanes; ++lane) {
          lanes.emplace_back([&, lane, seed = entry.sequence + lanes.size() + (100 * size_t{1} * rank)] {
            Team executor(context, entry.sequence, state, lane, static_cast<uint32_t>(seed));
            std::visit([&](const auto& algorithm) { run_tasks(executor, algorithm); }, job);
            add_relaxed(context.progress->peer_bytes_sent, executor.peer_bytes_sent);
          });
        }
      }
    }
    return leave(context, entry, 1) == Outcome::kSucceeded;
  }

 private:
  Setup setup_;
  Geometry geometry_;
  std::vector<std::byte> windows_;
  std::vector<Progress> progress_;
  std::vector<Status> status_;
  std::atomic<uint64_t> launches_ = 0;
};

template <class T>
std::byte* bytes_of(std::vector<T>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

}  // namespace crossdock::test
