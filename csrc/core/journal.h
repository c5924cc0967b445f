#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <optional>

#include "core/deadline.h"
#include "core/status.h"

namespace crossdock {

// What a rank has lately started in one group, and whom it waits for there. Any thread may call.
class Journal {
 public:
  static constexpr size_t kLength = 64;

  struct Entry {
    bool on_gpu = false;
    Mail::Kind mail = Mail::Kind::kNone;
    // Of a collective.
    std::optional<uint64_t> number;  // none if NCCL ran it
    Signature signature{};
    // Of a send or recv.
    int peer = 0;  // global, or negative for anyone
    Envelope envelope{};

    uint64_t started_ns = host_nanoseconds();

    // For example "CPU operation 5, barrier".
    [[nodiscard]] std::string describe() const;
  };

  struct Wait {
    std::string what;
    int peer;  // global, or negative for anyone
    uint64_t waited_ns;
  };

  void record(const Entry& entry);
  // Oldest first.
  [[nodiscard]] std::vector<Entry> recent(size_t count) const;

  // A wait on the host, which counts for a moment. Of several, the longest does.
  void note(Wait wait);
  // Keeps the present wait on record for a few seconds, while its failure is looked into.
  void prolong();
  // The executors of this page count for as long as the result is kept.
  [[nodiscard]] std::shared_ptr<void> watch(Status& status, const Roster& roster, bool on_gpu);

  // The longest that is going on.
  [[nodiscard]] std::optional<Wait> wait() const;

 private:
  struct Page {
    Stall* stall;
    std::vector<int> global_ranks;
    bool on_gpu;

    [[nodiscard]] std::optional<Wait> wait() const;
  };

  mutable std::mutex mutex_;
  std::array<Entry, kLength> entries_;
  uint64_t recorded_ = 0;
  std::list<Page> pages_;
  Wait noted_{};
  uint64_t noted_until_ns_ = 0;
};

}  // namespace crossdock
