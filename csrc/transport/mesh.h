#pragma once

#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/alarm.h"
#include "core/atlas.h"
#include "core/deadline.h"
#include "core/interrupt.h"
#include "core/roster.h"
#include "transport/socket.h"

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
};

// Where, with whom and for how long the ranks meet to make one window.
struct Meeting {
  std::shared_ptr<Store> store;
  std::string key;  // the same on all ranks, and never used before
  Roster roster;
  std::chrono::nanoseconds timeout;
  std::string host_id;  // ranks with different ids are on different hosts
  std::shared_ptr<Alarm> alarm = std::make_shared<Alarm>();
  std::function<bool()> abandoned = [] { return false; };  // brings the deadline forward to now
  bool apart = false;                                      // every rank counts as a host of its own
};

// A failure of the set-up that every rank gets at the same step, so that all can try something else.
struct SharedError : Error {
  explicit SharedError(const Error& error) : Error(error) {}
};

// A socket to every other rank on the host, and the store for the rest. Every method that is not const is
// collective, and ends by the deadline.
class Mesh {
 public:
  explicit Mesh(Meeting meeting);

  [[nodiscard]] const Roster& roster() const { return meeting_.roster; }
  [[nodiscard]] const std::shared_ptr<const Atlas>& atlas() const { return atlas_; }
  [[nodiscard]] bool spans_hosts() const { return atlas_->hosts() > 1; }
  // Its hosts, if there are several, differ only in their ids.
  [[nodiscard]] bool is_one_machine() const { return one_machine_; }
  [[nodiscard]] std::string store_host() const { return meeting_.store->host(); }
  [[nodiscard]] Clock::duration time_left() const { return deadline_ - Clock::now(); }
  [[nodiscard]] bool is_called_off() const {
    return alarm().is_raised() || meeting_.abandoned() || is_interrupted(began_ns_);
  }
  [[nodiscard]] Alarm& alarm() const { return *meeting_.alarm; }

  // On this host.
  [[nodiscard]] int seat() const { return atlas_->seat_of(roster().rank); }
  [[nodiscard]] int seats() const { return static_cast<int>(sockets_.size()); }
  [[nodiscard]] int rank_in(int seat) const { return atlas_->member(atlas_->host_of(roster().rank), seat); }
  [[nodiscard]] const Descriptor& socket(int seat) const { return sockets_[seat]; }

  // Gives every seat of the host, this one included, a copy of each seat's message.
  std::vector<Message> exchange(const std::string& bytes, int attachment = -1);

  // Gives every rank of the group each rank's value.
  template <class T>
  std::vector<T> gather(const T& mine) {
    static_assert(std::is_trivially_copyable_v<T>);
    std::vector<T> all(roster().size());
    const auto values = collect({reinterpret_cast<const char*>(&mine), sizeof mine});
    for (size_t rank = 0; rank < all.size(); ++rank) {
      std::memcpy(&all[rank], values[rank].data(), lesser(values[rank].size(), sizeof mine));
    }
    return all;
  }

  // Runs a step of the set-up. If it throws on any rank, every rank gets the same error.
  std::optional<Error> attempt(const std::function<void()>& step);
  void require(const std::function<void()>& step);

 private:
  // Returns each seat's address.
  std::vector<std::string> meet(const std::string& address);
  void admit(const Descriptor& listener, const std::string& address);
  std::vector<std::string> collect(const std::string& bytes);
  std::vector<std::string> collect_in_store(const std::string& bytes);
  // Polls until `missing` returns no rank.
  void wait_for(const std::function<std::vector<int>()>& missing);
  [[nodiscard]] Error left(int seat) const;

  Meeting meeting_;
  Clock::time_point deadline_;
  uint64_t began_ns_ = host_nanoseconds();
  int rounds_ = 0;
  std::shared_ptr<const Atlas> atlas_;
  bool one_machine_ = true;
  std::vector<Descriptor> sockets_;
};

}  // namespace crossdock
