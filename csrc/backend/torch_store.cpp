#include "backend/torch_store.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace crossdock {

std::vector<std::string> TorchStore::get(const std::vector<std::string>& keys) {
  std::vector<std::string> values;
  for (const std::vector<uint8_t>& value : store_->multiGet(keys)) {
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
    meeting.store = std::make_shared<TorchStore>(dynamic_cast<TorchStore&>(*meeting.store).store_->clone());
  }
  return meeting;
}

c10::intrusive_ptr<c10d::Store> TorchStore::keys_of(const Meeting& meeting) {
  return c10::make_intrusive<c10d::PrefixStore>(meeting.key,
                                                dynamic_cast<TorchStore&>(*meeting.store).store_);
}

}  // namespace crossdock
