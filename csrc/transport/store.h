#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace crossdock {

// The part of c10d's Store that ranks need to find each other. No call waits for a key.
class Store {
 public:
  virtual ~Store() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;
  // Returns the counter's new value.
  virtual int64_t increment(const std::string& key) = 0;
  virtual bool has(const std::vector<std::string>& keys) = 0;
  virtual std::vector<std::string> get(const std::vector<std::string>& keys) = 0;
  // The name by which this rank reaches it, or nothing if it is not on the network.
  virtual std::string host() = 0;
  // The global rank whose process serves it, if one does.
  virtual std::optional<int> keeper() { return std::nullopt; }
};

// A call to a store that is stopped, cut off or locked by a stopped rank would never return. These throw
// Error instead, once they have taken a second and `give_up` says so, and also if the store has gone.
class BoundedStore {
 public:
  BoundedStore(std::shared_ptr<Store> store, std::string group, std::function<bool()> give_up);

  void set(const std::string& key, const std::string& value) const;
  [[nodiscard]] int64_t increment(const std::string& key) const;
  [[nodiscard]] bool has(const std::string& key) const;
  [[nodiscard]] std::vector<std::string> get(const std::vector<std::string>& keys) const;
  [[nodiscard]] std::optional<std::string> find(const std::string& key) const;

  // Another store, with the same patience.
  [[nodiscard]] BoundedStore on(std::shared_ptr<Store> store) const {
    return {std::move(store), group_, give_up_};
  }

 private:
  template <class Call>
  auto bounded(const Call& call) const;

  std::shared_ptr<Store> store_;
  std::string group_;
  std::function<bool()> give_up_;
};

}  // namespace crossdock
