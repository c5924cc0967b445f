// Ranks as threads, on windows in one allocation, with tiny slots so that every lane wraps.
#pragma once

#include <sys/mman.h>

#include <catch2/catch.hpp>
#include <future>
#include <list>

#include "algorithms/engine.h"
#include "algorithms/run.h"
#include "shuffled_wire.h"
#include "team.h"

namespace crossdock::test {

struct Setup {
  int ranks;
  uint32_t depth = 3;
  int teams = 1;
  int lanes = 1;
  uint64_t first_sequence = 0;
  std::string hosts;  // a letter for each rank, if there are several
};

inline std::ostream& operator<<(std::ostream& out, const Setup& s) {
  return out << s.ranks << " ranks, depth " << s.depth << ", " << s.teams << " teams of " << s.lanes << " on "
             << s.hosts;
}

inline std::vector<Setup> setups() {
  return {
      {.ranks = 1},
      {.ranks = 2, .depth = 1, .first_sequence = (uint64_t{1} << 32) - 3},
      {.ranks = 3, .depth = 1, .teams = 3},
      {.ranks = 3, .depth = 4, .teams = 2, .lanes = 4},
      {.ranks = 5, .depth = 2, .lanes = 2, .first_sequence = UINT64_MAX - 3},
      {.ranks = 8, .depth = 64, .teams = 2},
      {.ranks = 2, .depth = 1, .hosts = "ab"},
      {.ranks = 5, .depth = 3, .teams = 2, .lanes = 3, .first_sequence = UINT64_MAX - 3, .hosts = "ababb"},
      {.ranks = 9, .depth = 1, .hosts = "aaaabaaaa"},
      {.ranks = 6, .depth = 16, .teams = 3, .hosts = "abccba"},
      {.ranks = 11, .depth = 2, .hosts = "abbcdddefgg"}};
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

template <class T>
std::byte* bytes_of(std::vector<T>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

template <class T>
std::shared_ptr<T> unowned(T* pointer) {
  return {std::shared_ptr<T>(), pointer};
}

// One rank, of a World or of a real group.
struct Member {
  int rank;
  Geometry geometry;
  std::function<void(const Operation&, const Job&)> run;  // throws if it fails
  std::function<RouteSummary()> last_route;
};

class World {
 public:
  explicit World(const Setup& setup)
      : World(setup,
              {.layout =
                   Layout(greater(setup.ranks * kMinWindowBytesPerRank, kMinWindowBytes), setup.ranks, 256),
               .widest_row = 1024,
               .smallest_piece = 128,
               .ring = {.slot = 512, .held = kMiB, .lead = 4 * kKiB},
               .inboxes = {.slot = 256, .held = kMiB, .lead = 4 * kKiB},
               .max_depth = setup.depth,
               .executors = 4,
               .direct_executors = 2},
              {.slot = 2048, .held = kMiB, .lead = 64 * kKiB}) {}

  World(const Setup& setup, const Geometry& geometry, Allowance far_lanes)
      : setup_(setup),
        geometries_(setup.ranks, geometry),
        windows_(zeros(geometry.layout.window_bytes() * setup.ranks)),
        progress_(setup.ranks),
        status_(setup.ranks) {
    for (int rank = 0; rank < setup.ranks; ++rank) {
      progress_[rank].sequence = setup.first_sequence;
      stations_.push_back({windows_.get(), &progress_[rank], &status_[rank], geometry.layout, rank});
    }
    if (!setup.hosts.empty()) {
      spread_over_hosts(far_lanes);
    }
  }

  [[nodiscard]] const Geometry& geometry(int rank) const { return geometries_[rank]; }

  [[nodiscard]] Member member(int rank) {
    return {rank, geometry(rank),
            [this, rank](const Operation& operation, const Job& job) {
              expect(run(rank, operation, job, std::chrono::minutes(10)), name(operation.signature.kind));
            },
            [this, rank] { return status(rank).route; }};
  }

  // Of all ranks, since the last call.
  Traffic take_traffic() {
    return Proxy::shared()->interrupt([&] {
      Traffic total;
      for (Switch::End& end : network_.ends) {
        const Traffic sent = std::exchange(end.sent, {});
        total = {total.writes + sent.writes, total.notices + sent.notices, total.bytes + sent.bytes};
      }
      return total;
    });
  }

  [[nodiscard]] Status& status(int rank) { return status_[rank]; }
  [[nodiscard]] Progress& progress(int rank) { return progress_[rank]; }

  // Returns false if the operation failed.
  bool run(int rank, const Operation& operation, const Job& job,
           std::chrono::nanoseconds timeout = std::chrono::seconds(60)) {
    const Context context = make_context(stations_[rank], operation, timeout, ++launches_, Ending::kReport);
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
    return leave(context, entry, 1, load_word(context.progress->failed) == 0) == Outcome::kSucceeded;
  }

 private:
  // Only what is touched takes memory.
  static std::shared_ptr<std::byte> zeros(size_t bytes) {
    void* memory =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return {static_cast<std::byte*>(memory), [bytes](std::byte* first) { munmap(first, bytes); }};
  }

  void spread_over_hosts(Allowance lanes) {
    std::vector<std::string> places;
    for (const char host : setup_.hosts) {
      places.emplace_back(1, host);
    }
    atlas_ = std::make_unique<Atlas>(places);
    const Layout layout = geometry(0).across_hosts(*atlas_, 0, lanes).layout;
    boards_ = zeros(layout.board_bytes() * setup_.ranks);
    network_.ends.resize(setup_.ranks);
    for (int rank = 0; rank < setup_.ranks; ++rank) {
      geometries_[rank] = geometry(rank).across_hosts(*atlas_, rank, lanes);
      const int host = atlas_->host_of(rank);
      const int seat = atlas_->seat_of(rank);
      std::byte* windows = windows_.get() + (atlas_->before(host) * layout.window_bytes());
      std::byte* boards = boards_.get() + (atlas_->before(host) * layout.board_bytes());
      std::byte* mine = windows + (seat * layout.window_bytes());
      network_.ends[rank].window = {mine, layout.window_bytes()};
      Port& port = ports_.emplace_back(Port::Memory{unowned(mine), unowned(boards), layout.board_bytes(),
                                                    atlas_->seats(host), std::make_shared<CommandQueue>()},
                                       std::make_unique<ShuffledWire>(network_, rank));
      stations_[rank] = {boards,
                         &progress_[rank],
                         &status_[rank],
                         layout,
                         rank,
                         seat,
                         {atlas_.get(), windows, port.commands(), &port.doorbell(), host}};
    }
  }

  Setup setup_;
  std::vector<Geometry> geometries_;
  std::shared_ptr<std::byte> windows_;
  std::shared_ptr<std::byte> boards_;
  std::vector<Progress> progress_;
  std::vector<Status> status_;
  std::vector<Station> stations_;
  std::unique_ptr<Atlas> atlas_;
  Switch network_;
  std::list<Port> ports_;
  std::atomic<uint64_t> launches_ = 0;
};

}  // namespace crossdock::test
