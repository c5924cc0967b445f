#pragma once

#include <condition_variable>
#include <unordered_set>

#include "cpu/mailbox.h"
#include "cpu/minder.h"
#include "transport/pairing.h"

namespace crossdock::cpu {

// Carries a group's sends and recvs on the CPU. Whoever waits for a letter moves all of them, and a thread
// does so while nobody waits. Each link is made on a thread of its own. Any thread may call.
class Courier {
 public:
  // `on_thread` runs on the courier's thread before that ends any letter.
  Courier(Meeting group, Settings settings, std::function<void()> on_thread = [] {});
  Courier(const Courier&) = delete;
  Courier& operator=(const Courier&) = delete;
  ~Courier() { close(); }

  void post(const LetterPtr& letter);

  // From the first of these calls, the letter fails the group if its peer leaves. From the first with a
  // timeout, also if that passes.
  void watch(const LetterPtr& letter, std::optional<Clock::duration> timeout);

  // Returns whether the letter ended by then.
  bool await(const Letter& letter, Clock::time_point until = Clock::time_point::max());
  void await_pending(bool recvs_too, Clock::duration timeout);

  // For the part of a letter's end that is a user's, and so may wait for another letter.
  void mind(const std::function<void()>& callback);

  Traffic traffic();

  // Ends the threads, and every letter with an error.
  void close();

 private:
  // Takes the lock ahead of those who poll.
  std::unique_lock<std::mutex> cut_in();
  // Runs `call` on the mailbox, and then ends what has finished or failed, outside the lock.
  template <class Call>
  void attend(std::unique_lock<std::mutex> lock, const Call& call);
  // Returns whether anything moved. `worried`: nothing has for a while.
  bool drive(bool worried);
  // Throws what keeps a watched letter from ending.
  void inspect();
  void note_wait(const Letter& letter) const;
  void link(int peer);
  void serve(const std::function<void()>& on_thread);
  void answer_knocks();
  std::set<int> find_strangers_gone(const BoundedStore& store);

  Pairing pairing_;
  Settings settings_;
  bool crowded_ = 2 * pairing_.group().roster.size() > usable_cores();
  std::atomic<bool> closed_ = false;
  std::atomic<int> cutting_in_ = 0;
  std::atomic<int> waiters_ = 0;
  bool door_is_gone_ = false;  // the thread's own

  std::mutex mutex_;
  std::condition_variable posted_;
  Mailbox mailbox_;
  std::unordered_set<LetterPtr> pending_;
  std::unordered_set<LetterPtr> watched_;
  std::deque<std::pair<LetterPtr, std::exception_ptr>> ending_;
  int pending_sends_ = 0;
  Clock::time_point last_move_;
  bool asleep_ = false;
  std::map<int, std::thread> linkers_;
  std::map<int, Error> unlinked_;  // which matters only to a letter that is watched
  std::set<int> strangers_gone_;   // ranks that left with no link to this one
  Clock::time_point next_vigil_;
  std::thread thread_;
  Minder minder_;
};

}  // namespace crossdock::cpu
