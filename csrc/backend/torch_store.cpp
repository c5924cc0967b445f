#include "backend/torch_store.h"

#include <future>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace crossdock {
namespace {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

// A store that has gone is dialled again and again until its timeout, but the old connection knows at once.
StorePtr dial(const StorePtr& store) {
  const auto outcome = std::make_shared<std::promise<StorePtr>>();
  const auto is_settled = std::make_shared<std::atomic<bool>>();
  auto race = [&](const auto& call) {
    std::thread([=] {
      try {
        if (StorePtr dialled = call(); dialled && !is_settled->exchange(true)) {
          outcome->set_value(std::move(dialled));
        }
      } catch (...) {
        if (!is_settled->exchange(true)) {
          outcome->set_exception(std::current_exception());
        }
      }
    }).detach();
  };
  auto dialled = outcome->get_future();
  race([store] { return store->clone(); });
  if (dialled.wait_for(kVigilPeriod) != std::future_status::ready) {
    race([store] {
      store->check({"any"});
      return StorePtr();
    });
  }
  return dialled.get();
}

}  // namespace

c10d::Store& TorchStore::connection() {
  const std::scoped_lock lock(dialling_);
  if (!own_) {
    own_ = dials_anew_ ? dial(store_) : store_;
  }
  return *own_;
}

std::vector<std::string> TorchStore::get(const std::vector<std::string>& keys) {
  std::vector<std::string> values;
  for (const std::vector<uint8_t>& value : connection().multiGet(keys)) {
    values.emplace_back(value.begin(), value.end());
  }
  return values;
}

std::string TorchStore::host() {
  auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store_.get());
  const auto inner = prefixed != nullptr ? prefixed->getUnderlyingNonPrefixStore() : store_;
  const auto* tcp = dynamic_cast<const c10d::TCPStore*>(inner.get());
  return tcp != nullptr ? tcp->getHost() : "";
}

std::optional<int> TorchStore::keeper() {
  const char* by_launcher = std::getenv("TORCHELASTIC_USE_AGENT_STORE");
  return by_launcher != nullptr && std::string_view(by_launcher) == "True" ? std::nullopt : std::optional(0);
}

Meeting TorchStore::on_own_connection(Meeting meeting) {
  if (!meeting.store->host().empty()) {
    meeting.store = std::make_shared<TorchStore>(dynamic_cast<TorchStore&>(*meeting.store).store_, true);
  }
  return meeting;
}

c10::intrusive_ptr<c10d::Store> TorchStore::keys_of(const Meeting& meeting) {
  return c10::make_intrusive<c10d::PrefixStore>(meeting.key,
                                                dynamic_cast<TorchStore&>(*meeting.store).store_);
}

}  // namespace crossdock
