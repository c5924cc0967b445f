#pragma once

#include "core/settings.h"
#include "transport/beacon.h"
#include "transport/store.h"

namespace crossdock {

// A rank's knowledge of its group's processes, which needs no window: who is alive, and who waits for whom.
// Ranks are global here. Any thread may call.
class Lookout {
 public:
  // Where the group's ranks leave their locators.
  struct Place {
    std::shared_ptr<Store> store;
    std::string key;
  };

  // `world` is the default group's, if that is another and there is one.
  Lookout(Place place, Roster roster, std::shared_ptr<Alarm> alarm, const Settings& settings,
          std::shared_ptr<Lookout> world = nullptr, std::shared_ptr<Beacon> beacon = Beacon::shared());
  Lookout(const Lookout&) = delete;
  Lookout& operator=(const Lookout&) = delete;
  ~Lookout() { retire(); }

  // Lets the others find this rank: at `address`, if there is one, from other machines.
  void publish(const BoundedStore& store, const Address& address = {});
  // From now on they are told that it has left.
  void retire();

  [[nodiscard]] Journal& journal() const { return post_->journal; }
  [[nodiscard]] Locator locator() const;
  void learn(const Locator& locator) { post_->learn(locator); }
  // With `widely`, it also reads the default group's store, over a connection that the user may be blocking.
  std::optional<Locator> locate(const BoundedStore& store, int rank, bool widely);

  // Which of `ranks` have exited or left. If one knows the group to have failed, this raises the alarm.
  std::vector<int> find_deserters(const BoundedStore& store, const std::vector<int>& ranks, bool widely);

  // What a rank said when it left: the failure elsewhere that made it.
  void note_farewell(int rank, const Error& setback);
  [[nodiscard]] std::optional<Error> setback() const;
  // The process is about to end, so all of its groups fail.
  void fail_everywhere(const Error& cause) const;

  // The error with the ranks that are really at fault, and with where every rank is. Takes up to a second.
  Error diagnose(const Error& error);
  std::string view(const BoundedStore& store, uint32_t recent);
  // The roster, with the hosts that are known.
  [[nodiscard]] Roster with_hosts(Roster roster) const;

 private:
  [[nodiscard]] std::shared_ptr<Beacon> beacon() const;

  const Place place_;
  const Roster roster_;
  const std::shared_ptr<Post> post_;
  const std::shared_ptr<Lookout> world_;
  const std::string host_;
  const uint64_t number_;

  mutable std::mutex mutex_;
  std::shared_ptr<Beacon> beacon_;  // null once retired
  std::map<int, Error> farewells_;
};

}  // namespace crossdock
