#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "transport/mesh.h"

namespace crossdock {

class TorchStore : public Store {
 public:
  explicit TorchStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override { store_->set(key, value); }
  int64_t increment(const std::string& key) override { return store_->add(key, 1); }
  bool has(const std::vector<std::string>& keys) override { return store_->check(keys); }
  std::vector<std::string> get(const std::vector<std::string>& keys) override;
  std::string host() override;
  std::optional<int> keeper() override;

  // For other threads: a TCPStore's connection serves nobody else while the user waits for a key.
  static Meeting on_own_connection(Meeting meeting);
  // The meeting's keys, for another backend.
  static c10::intrusive_ptr<c10d::Store> keys_of(const Meeting& meeting);

 private:
  c10::intrusive_ptr<c10d::Store> store_;
};

}  // namespace crossdock
