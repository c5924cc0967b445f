#pragma once

#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/deadline.h"
#include "core/roster.h"
#include "transport/socket.h"

namespace crossdock {

// The part of c10d's Store that ranks need to find each other. No call waits for a key.
class Store {
 public:
  virtual ~Store() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual bool has(const std::vector<std::string>& keys) = 0;
  virtual std::vector<std::string> get(const std::vector<std::string>& keys) = 0;
};

// Where, with whom and for how long the ranks meet to make one window.
struct Meeting {
  std::shared_ptr<Store> store;
  std::string key;  // the same on all ranks, and never used before
  Roster roster;
  std::chrono::nanoseconds timeout;
  std::function<bool()> aborted = [] { return false; };
};

// A socket to every other rank on the host. Every method is collective, and ends by the deadline.
class Mesh {
 public:
  explicit Mesh(Meeting meeting);

  [[nodiscard]] const Roster& roster() const { return meeting_.roster; }
  [[nodiscard]] const Descriptor& socket(int peer) const { return sockets_[peer]; }

  // Gives every rank, this one included, a copy of each rank's message.
  std::vector<Message> exchange(const std::string& bytes, int attachment = -1);

  template <class T>
  std::vector<T> gather(const T& mine) {
    static_assert(std::is_trivially_copyable_v<T>);
    std::vector<T> all(roster().size());
    const auto messages = exchange({reinterpret_cast<const char*>(&mine), sizeof mine});
    for (size_t rank = 0; rank < all.size(); ++rank) {
      std::memcpy(&all[rank], messages[rank].bytes.data(), lesser(messages[rank].bytes.size(), sizeof mine));
    }
    return all;
  }

  // Runs a step of the set-up. If it throws on any rank, every rank gets the same error.
  std::optional<Error> attempt(const std::function<void()>& step);
  void require(const std::function<void()>& step);

 private:
  std::vector<std::string> meet(const std::string& address);
  void admit(const Descriptor& listener, const std::string& address);
  // Polls until `missing` returns no rank.
  void wait_for(const std::function<std::vector<int>()>& missing);
  [[nodiscard]] Error left(int peer) const;

  Meeting meeting_;
  Clock::time_point deadline_;
  std::vector<Descriptor> sockets_;
};

}  // namespace crossdock
