#include "transport/store.h"

#include <future>

#include "core/deadline.h"
#include "core/error.h"

namespace crossdock {

BoundedStore::BoundedStore(std::shared_ptr<Store> store, std::string group, std::function<bool()> give_up)
    : store_(std::move(store)), group_(std::move(group)), give_up_(std::move(give_up)) {}

template <class Call>
auto BoundedStore::bounded(const Call& call) const {
  using namespace std::chrono_literals;
  auto lost = [&](const std::string& how) {
    const std::string host = store_->host();
    const std::optional<int> keeper = host.empty() ? std::nullopt : store_->keeper();
    return Error(text("crossdock group ", group_, ": the store", host.empty() ? "" : " at " + host,
                      keeper ? text(", which rank ", *keeper, " serves, ") : " ", how),
                 keeper ? std::vector{*keeper} : std::vector<int>{}, Doubt::kStalled);
  };
  std::packaged_task<decltype(call(*store_))()> task([store = store_, call] { return call(*store); });
  auto result = task.get_future();
  std::thread thread(std::move(task));
  for (const auto patient_until = Clock::now() + 1s; result.wait_for(50ms) != std::future_status::ready;) {
    if (Clock::now() > patient_until && give_up_()) {
      thread.detach();
      throw lost("does not answer");
    }
  }
  thread.join();
  try {
    return result.get();
  } catch (const std::exception& error) {
    const std::string cause = error.what();
    throw lost(text("has gone (", cause.substr(0, cause.find('\n')), ")"));
  }
}

void BoundedStore::set(const std::string& key, const std::string& value) const {
  bounded([=](Store& store) { store.set(key, value); });
}

int64_t BoundedStore::increment(const std::string& key) const {
  return bounded([=](Store& store) { return store.increment(key); });
}

bool BoundedStore::has(const std::string& key) const {
  return bounded([=](Store& store) { return store.has({key}); });
}

std::vector<std::string> BoundedStore::get(const std::vector<std::string>& keys) const {
  return bounded([=](Store& store) { return store.get(keys); });
}

std::optional<std::string> BoundedStore::find(const std::string& key) const {
  return bounded(
      [=](Store& store) { return store.has({key}) ? std::optional(store.get({key})[0]) : std::nullopt; });
}

}  // namespace crossdock
