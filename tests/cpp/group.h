// Ranks as threads that meet through a store, as real ones do.
#pragma once

#include <map>
#include <numeric>

#include "cpu/engine.h"
#include "world.h"

namespace crossdock::test {

class MemoryStore : public Store {
 public:
  void set(const std::string& key, const std::string& value) override {
    const std::scoped_lock lock(mutex_);
    values_[key] = value;
  }

  int64_t increment(const std::string& key) override {
    const std::scoped_lock lock(mutex_);
    return ++counters_[key];
  }

  bool has(const std::vector<std::string>& keys) override {
    const std::scoped_lock lock(mutex_);
    return std::ranges::all_of(keys, [&](const std::string& key) { return values_.contains(key); });
  }

  std::vector<std::string> get(const std::vector<std::string>& keys) override {
    const std::scoped_lock lock(mutex_);
    keys_read += keys.size();
    std::vector<std::string> values(keys.size());
    std::ranges::transform(keys, values.begin(), [&](const std::string& key) { return values_.at(key); });
    return values;
  }

  std::string host() override { return ""; }

  size_t keys_read = 0;

 private:
  std::mutex mutex_;
  std::map<std::string, std::string> values_;
  std::map<std::string, int64_t> counters_;
};

struct Group {
  std::string hosts = "aaa";  // a letter for each rank
  std::shared_ptr<MemoryStore> store = std::make_shared<MemoryStore>();

  [[nodiscard]] int ranks() const { return static_cast<int>(hosts.size()); }

  [[nodiscard]] Meeting meeting(int rank, std::chrono::nanoseconds timeout = std::chrono::seconds(60)) const {
    std::vector<int> members(hosts.size());
    std::ranges::iota(members, 0);
    Meeting meeting{store, "key", {"g", rank, members, {}}, timeout, {hosts[rank]}};
    meeting.lookout = std::make_shared<Lookout>(Lookout::Place{store, "key"}, meeting.roster, meeting.alarm,
                                                Settings{.host_id = meeting.host_id});
    return meeting;
  }
};

inline Member member_of(Engine& engine) {
  return {engine.monitor().roster().rank, engine.geometry(),
          [&](const Operation& operation, const Job& job) { engine.run(operation, job); },
          [&] { return engine.last_route(); }};
}

template <class Call>
void expect_error(const Call& call, const std::vector<int>& ranks, const std::string& words) {
  try {
    call();
  } catch (const Error& error) {
    expect(error.ranks() == ranks && std::string_view(error.what()).contains(words), error.what());
    return;
  }
  expect(false, "no error");
}

inline void barrier(Engine& engine) { engine.run({}, choose_algorithm(engine.geometry(), {}, {})); }

}  // namespace crossdock::test
