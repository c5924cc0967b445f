#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/atlas.h"
#include "core/interrupt.h"
#include "core/printing.h"
#include "transport/meeting.h"
#include "transport/socket.h"

namespace crossdock {

// A failure of the set-up that every rank gets at the same step, so that all can try something else.
struct SharedError : Error {
  explicit SharedError(const Error& error) : Error(error) {}
};

// A socket to every other rank on the host, and the store for the rest. Every method that is not const is
// collective, and ends by the deadline.
class Mesh {
 public:
  explicit Mesh(Meeting meeting);

  [[nodiscard]] const Meeting& meeting() const { return meeting_; }
  [[nodiscard]] const Roster& roster() const { return meeting_.roster; }
  [[nodiscard]] const std::shared_ptr<const Atlas>& atlas() const { return atlas_; }
  [[nodiscard]] bool spans_hosts() const { return atlas_->hosts() > 1; }
  // Its hosts, if there are several, differ only in their ids.
  [[nodiscard]] bool is_one_machine() const { return one_machine_; }
  [[nodiscard]] std::string store_host() const { return meeting_.store->host(); }
  [[nodiscard]] Clock::duration time_left() const { return deadline_ - Clock::now(); }
  // For a step that waits by itself. The next collective method throws the reason.
  [[nodiscard]] bool is_called_off();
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
    std::vector<T> all;
    for (const std::string& value : collect(print_bytes(mine))) {
      all.push_back(parse_bytes<T>(value));
    }
    return all;
  }

  // Lets ranks on other machines ask after this one at `address`.
  void open_beacon(const Address& address);

  // Runs a step of the set-up. If it throws on any rank, every rank gets the same error.
  std::optional<Error> attempt(const std::function<void()>& step);
  void require(const std::function<void()>& step);

 private:
  // Returns each seat's address.
  std::vector<std::string> meet(const std::string& address);
  void admit(const Descriptor& listener, const std::string& address);
  std::vector<std::string> collect(const std::string& bytes);
  std::vector<std::string> collect_in_store(const std::string& bytes);
  [[nodiscard]] BoundedStore store() const;

  struct Awaited {
    std::function<bool()> done;
    std::function<bool(int rank)> is_missing;
    bool needs_everyone = false;  // no rank can have finished the set-up yet
  };
  void wait_for(const Awaited& awaited);
  // Now and then, looks for a reason why the wait cannot end.
  void keep_vigil(const Awaited& awaited);
  void note_wait(const char* what, int peer) const;
  [[nodiscard]] Error lateness(const std::vector<int>& missing) const;
  [[nodiscard]] std::optional<Error> told_failure() const;
  // Tells the others, so that they do not blame this rank for leaving.
  [[noreturn]] void fail(const Error& error);
  [[noreturn]] void fail_for_lack_of(int seat);

  Meeting meeting_;
  Clock::time_point deadline_;
  uint64_t began_ns_ = host_nanoseconds();
  int rounds_ = 0;
  Clock::time_point next_vigil_ = Clock::now() + kVigilPeriod;
  int last_watched_ = meeting_.roster.rank;
  std::optional<Error> doom_;
  std::shared_ptr<const Atlas> atlas_;
  bool one_machine_ = true;
  std::vector<Descriptor> sockets_;
};

}  // namespace crossdock
