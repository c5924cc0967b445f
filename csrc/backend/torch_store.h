#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "transport/mesh.h"

namespace crossdock {

class TorchStore : public Store {
 public:
  explicit TorchStore(c10::intrusive_ptr<c10d::Store> store, bool dials_anew = false)
      : store_(std::move(store)), dials_anew_(dials_anew) {}

  void set(const std::string& key, const std::string& value) override { connection().set(key, value); }
  int64_t increment(const std::string& key) override { return connection().add(key, 1); }
  bool has(const std::vector<std::string>& keys) override { return connection().check(keys); }
  std::vector<std::string> get(const std::vector<std::string>& keys) override;
  std::string host() override;
  std::optional<int> keeper() override;

  // For other threads: a TCPStore's connection serves nobody else while the user waits for a key.
  static Meeting on_own_connection(Meeting meeting);
  // The meeting's keys, for another backend.
  static c10::intrusive_ptr<c10d::Store> keys_of(const Meeting& meeting);

 private:
  // Dialling waits for the store like any call, so it belongs in the first one, which has a deadline.
  c10d::Store& connection();

  const c10::intrusive_ptr<c10d::Store> store_;
  const bool dials_anew_;
  std::mutex dialling_;
  c10::intrusive_ptr<c10d::Store> own_;
};

}  // namespace crossdock
