#pragma once

#include <map>

#include "core/alarm.h"
#include "core/journal.h"
#include "transport/inquiry.h"
#include "transport/poller.h"

namespace crossdock {

// What a beacon knows of one of its process's groups. Any thread may call.
class Post {
 public:
  Post(std::string group, int rank, std::shared_ptr<Alarm> alarm)
      : group(std::move(group)), rank(rank), alarm(std::move(alarm)) {}

  void learn(const Locator& locator);
  [[nodiscard]] std::optional<Locator> find(int global_rank) const;
  [[nodiscard]] std::vector<Locator> directory() const;

  const std::string group;
  const int rank;  // global
  const std::shared_ptr<Alarm> alarm;
  Journal journal;

 private:
  mutable std::mutex mutex_;
  std::map<int, Locator> locators_;
};

// A process's thread that answers inquiries. It makes no CUDA call and never waits for another thread's
// work, so silence means that the whole process is stopped or cut off.
class Beacon {
 public:
  // The thread lasts as long as anyone holds this.
  static std::shared_ptr<Beacon> shared();

  Beacon();
  Beacon(const Beacon&) = delete;
  Beacon& operator=(const Beacon&) = delete;
  ~Beacon();

  // Returns the post's number.
  uint64_t add(std::shared_ptr<Post> post);
  void remove(uint64_t number);
  // Lets other machines ask. Only the first address is taken.
  void listen_at(const Address& address);
  // Without its post, rank and host.
  [[nodiscard]] Locator locator() const;

  // As in Answer.
  [[nodiscard]] std::optional<Error> setback() const;
  [[nodiscard]] std::vector<std::shared_ptr<Post>> posts() const;

 private:
  struct Caller {
    Descriptor socket;
    bool is_same_user;
    std::string heard;
    std::string unsent;
  };

  // The last that happened in groups of this process.
  struct History {
    uint64_t started_ns = 0;
    uint64_t failed_ns = 0;
    std::optional<Error> failure;

    void add(const Post& post);
  };

  void serve();
  void admit(bool over_tcp);
  // Returns false once the caller is done with.
  bool attend(Caller& caller);
  [[nodiscard]] Answer answer(const Question& question) const;

  mutable std::mutex mutex_;
  Locator locator_{fresh_secret(), fresh_secret(), this_machine()};
  std::map<uint64_t, std::shared_ptr<Post>> posts_;
  uint64_t next_post_ = 1;
  History of_removed_;
  Descriptor unix_listener_;
  Descriptor tcp_listener_;

  Descriptor stop_;
  Poller poller_;
  std::map<uint64_t, Caller> callers_;  // the thread's own; oldest first
  uint64_t callers_so_far_ = 0;
  std::thread thread_;
};

}  // namespace crossdock
