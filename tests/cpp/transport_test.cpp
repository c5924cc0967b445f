#include <latch>
#include <map>

#include "cpu/engine.h"
#include "cpu/worker.h"
#include "world.h"

namespace crossdock::test {
namespace {

using namespace std::chrono_literals;

class MemoryStore : public Store {
 public:
  void set(const std::string& key, const std::string& value) override {
    const std::scoped_lock lock(mutex_);
    values_[key] = value;
  }

  bool has(const std::vector<std::string>& keys) override {
    const std::scoped_lock lock(mutex_);
    return std::ranges::all_of(keys, [&](const std::string& key) { return values_.contains(key); });
  }

  std::vector<std::string> get(const std::vector<std::string>& keys) override {
    const std::scoped_lock lock(mutex_);
    std::vector<std::string> values(keys.size());
    std::ranges::transform(keys, values.begin(), [&](const std::string& key) { return values_.at(key); });
    return values;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::string> values_;
};

struct Group {
  std::shared_ptr<MemoryStore> store = std::make_shared<MemoryStore>();

  [[nodiscard]] Meeting meeting(int rank, std::chrono::nanoseconds timeout = 60s) const {
    return {store, "key", {"g", rank, {0, 1, 2}, {}}, timeout};
  }
};

template <class Call>
void expect_error(const Call& call, const std::vector<int>& ranks, const std::string& words) {
  try {
    call();
  } catch (const Error& error) {
    expect(error.ranks() == ranks && std::string(error.what()).find(words) != std::string::npos,
           error.what());
    return;
  }
  expect(false, "no error");
}

void barrier(Engine& engine) { engine.run({}, choose_algorithm(engine.geometry(), {}, {})); }

TEST_CASE("stray connections neither stop nor delay a meeting") {
  const Group group;
  std::vector<Descriptor> strays;
  on_threads(3, [&](int rank) {
    if (rank == 1) {
      for (Backoff backoff; !group.store->has({"key/0"});) {
        backoff.pause();
      }
      const std::string card = group.store->get({"key/0"})[0];
      const size_t begin = card.find("crossdock-");
      const std::string address = card.substr(begin, card.find('\n', begin) - begin);
      connect_to(address);
      strays.push_back(connect_to(address));
      send_message(strays.emplace_back(connect_to(address)), "abc");
    }
    Mesh mesh(group.meeting(rank));
    expect(mesh.gather(rank * 7) == std::vector{0, 7, 14}, "the gathered values");
  });
}

TEST_CASE("a meeting names the rank that is absent") {
  const Group group;
  on_threads(2,
             [&](int rank) { expect_error([&] { Mesh(group.meeting(rank, 500ms)); }, {2}, "did not join"); });
}

TEST_CASE("a step that fails on one rank fails on all") {
  const Group group;
  on_threads(3, [&](int rank) {
    Mesh mesh(group.meeting(rank));
    auto allocate = [&] { expect(rank != 1, describe_shortage(4096, "no memory").c_str()); };
    expect_error([&] { mesh.require(allocate); }, {1}, "4096 bytes cannot be allocated");
    expect_error([&] { agree_on_window_bytes(mesh, rank == 2 ? 1 : 0, 2); }, {0, 2}, "CROSSDOCK_WINDOW_SIZE");
  });
}

TEST_CASE("the first failure reaches every rank and stays") {
  const Group group;
  const bool leaves = GENERATE(false, true);
  on_threads(3, [&](int rank) {
    cpu::Engine engine(group.meeting(rank), {});
    if (rank != 2) {
      for (int call = 0; call < 2; ++call) {
        expect_error([&] { barrier(engine); }, {2}, leaves ? "exited or left" : "the first cause");
      }
    } else if (!leaves) {
      engine.monitor().fail(Error("the first cause", {2}));
    }
  });
}

TEST_CASE("a worker keeps calls in order, also those made by its callbacks") {
  std::vector<int> order;
  cpu::Worker worker;
  std::latch all_posted(1);
  worker.post(
      [&] {
        all_posted.wait();
        order.push_back(0);
      },
      [&] { worker.run_here([&] { order.push_back(2); }); });
  worker.post([&] { order.push_back(1); }, [] {});
  all_posted.count_down();
  worker.stop();
  worker.post([&] { order.push_back(3); }, [] {});
  worker.run_here([&] { order.push_back(4); });
  CHECK(order == std::vector{0, 1, 2, 3, 4});
}

}  // namespace
}  // namespace crossdock::test
