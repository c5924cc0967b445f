#pragma once

#include <atomic>
#include <functional>
#include <thread>
#include <vector>

namespace crossdock::cpu {

int usable_cores();

// Threads that help one caller at a time with large transfers, since one core cannot keep memory busy.
class Crew {
 public:
  static constexpr int kMostMembers = 4;

  // The caller and its helpers take no more than its share of the cores among `threads`.
  explicit Crew(int threads);
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  ~Crew();

  [[nodiscard]] int members() const { return members_; }

  // Calls `part(i)` for each i below members(). The caller takes what no helper has, so it waits only for
  // helpers that have started. `part` must not throw.
  void share(const std::function<void(int)>& part);

 private:
  static constexpr int kDismissed = -1;

  // Returns false if there was no part to take.
  bool take_part();
  void help();

  int members_;
  const std::function<void(int)>* part_ = nullptr;
  std::atomic<int> untaken_ = 0;
  std::atomic<int> unfinished_ = 0;
  std::vector<std::jthread> helpers_;
};

}  // namespace crossdock::cpu
