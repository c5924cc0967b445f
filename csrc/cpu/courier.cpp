#include "cpu/courier.h"

#include <pthread.h>

#include "core/stall.h"

namespace crossdock::cpu {
namespace {

using namespace std::chrono_literals;

// Waking the thread would cost a caller more than a short message does, so for a while it naps.
constexpr Clock::duration kNap = 200us;
constexpr Clock::duration kLinger = 20ms;
constexpr Clock::duration kStall = 10ms;
constexpr Clock::duration kRarestLookAtDoor = 50ms;

}  // namespace

Courier::Courier(Meeting group, Settings settings, std::function<void()> on_thread)
    : pairing_(std::move(group)),
      settings_(std::move(settings)),
      mailbox_(pairing_.group()),
      minder_(on_thread) {
  settings_.window_bytes = Pairing::kWindowBytes;
  settings_.first_sequence = 0;
  thread_ = std::thread(&Courier::serve, this, std::move(on_thread));
}

void Courier::close() {
  {
    const auto lock = cut_in();
    if (closed_.exchange(true)) {
      return;
    }
  }
  posted_.notify_all();
  thread_.join();
  for (auto& [peer, linker] : linkers_) {
    linker.join();
  }
  drive(/*worried=*/false);
  minder_.stop();
  const auto lock = cut_in();
  mailbox_.disconnect();
}

std::unique_lock<std::mutex> Courier::cut_in() {
  ++cutting_in_;
  std::unique_lock lock(mutex_);
  --cutting_in_;
  return lock;
}

template <class Call>
void Courier::attend(std::unique_lock<std::mutex> lock, const Call& call) {
  const Meeting& group = pairing_.group();
  std::exception_ptr error;
  try {
    group.alarm->check();
    if (closed_) {
      error = std::make_exception_ptr(group.roster.error("it was destroyed before a recv ended", {}));
    } else {
      call();
    }
  } catch (const Error& failure) {
    error = std::make_exception_ptr(group.fail(failure));
  } catch (const std::bad_alloc&) {
    const int me = group.roster.rank;
    error = std::make_exception_ptr(group.alarm->raise(group.roster.error(
        text(group.roster.describe({me}), " has no memory for messages that it has not asked for"), {me})));
  }
  auto retire = [&](const LetterPtr& letter, const std::exception_ptr& how) {
    ending_.emplace_back(letter, how);
    pending_sends_ -= letter->sends ? 1 : 0;
    watched_.erase(letter);
    pending_.erase(letter);
  };
  for (const LetterPtr& letter : mailbox_.take_finished()) {
    retire(letter, nullptr);
  }
  while (error && !pending_.empty()) {
    retire(LetterPtr(*pending_.begin()), error);
  }
  // One at a time, because a letter's end may wait for another's.
  while (!ending_.empty()) {
    const auto [letter, how] = std::move(ending_.front());
    ending_.pop_front();
    lock.unlock();
    std::exchange(letter->on_end, nullptr)(letter->peer, how);
    letter->ended = true;
    lock.lock();
  }
}

void Courier::post(const LetterPtr& letter) {
  auto lock = cut_in();
  if (pending_.empty()) {
    last_move_ = Clock::now();
  }
  pending_.insert(letter);
  pending_sends_ += letter->sends ? 1 : 0;
  attend(std::move(lock), [&] {
    link(letter->peer);
    mailbox_.post(letter);
    if (std::exchange(asleep_, false)) {
      posted_.notify_all();
    }
  });
}

void Courier::link(int peer) {
  if (peer == Letter::kAnyone || peer == pairing_.group().roster.rank || linkers_.contains(peer)) {
    return;
  }
  linkers_[peer] = std::thread([this, peer] {
    Alarm& alarm = *pairing_.group().alarm;
    try {
      if (pairing_.greet(peer, [&] { return closed_ || alarm.is_raised(); })) {
        Meeting meeting = pairing_.meeting_with(peer, "window");
        meeting.abandoned = [this] { return closed_.load(); };
        auto engine = std::make_shared<Engine>(meeting, settings_);
        // The store may end with the first of the two to finish.
        engine->run({}, choose_algorithm(engine->geometry(), {}, {}));
        const auto lock = cut_in();
        mailbox_.connect(peer, std::move(engine));
      }
    } catch (const std::exception& error) {
      const auto lock = cut_in();
      unlinked_.emplace(peer, pairing_.failure(peer, error));
    }
  });
}

void Courier::watch(const LetterPtr& letter, std::optional<Clock::duration> timeout) {
  const auto lock = cut_in();
  if (pending_.contains(letter)) {
    watched_.insert(letter);
    if (timeout && !letter->deadline) {
      letter->timeout = *timeout;
      letter->deadline = Clock::now() + *timeout;
    }
  }
}

bool Courier::drive(bool worried) {
  while (cutting_in_ > 0) {
    std::this_thread::yield();
  }
  bool moved = false;
  attend(std::unique_lock(mutex_), [&] {
    const auto now = Clock::now();
    moved = mailbox_.step(/*stalled=*/pending_sends_ > 0 && now - last_move_ > kStall);
    if (moved) {
      last_move_ = now;
    } else if (worried) {
      inspect();
    }
  });
  return moved;
}

void Courier::inspect() {
  for (const LetterPtr& letter : watched_) {
    if (const auto failed = unlinked_.find(letter->peer); failed != unlinked_.end()) {
      throw Error(failed->second);
    }
    const bool deserted = mailbox_.is_deserted(*letter, strangers_gone_);
    const bool late = letter->deadline && Clock::now() > letter->deadline;
    note_wait(*letter);
    if (!deserted && !late) {
      continue;
    }
    // A peer may have done its part just before it left.
    if (mailbox_.step(/*stalled=*/false)) {
      return;
    }
    throw mailbox_.failure_of(*letter, deserted ? Cause::kDeparted : Cause::kTimeout);
  }
}

void Courier::note_wait(const Letter& letter) const {
  const Meeting& group = pairing_.group();
  const auto waited = letter.deadline ? letter.timeout - (*letter.deadline - Clock::now()) : 0ns;
  if (static_cast<uint64_t>(waited.count()) > kStallNanoseconds) {
    const Journal::Entry entry{.mail = letter.sends ? Mail::Kind::kSend : Mail::Kind::kRecv,
                               .peer = letter.peer < 0 ? -1 : group.roster.global_ranks[letter.peer],
                               .envelope = letter.envelope};
    group.lookout->journal().note({entry.describe(), entry.peer, static_cast<uint64_t>(waited.count())});
  }
}

bool Courier::await(const Letter& letter, Clock::time_point until) {
  const uint64_t began_ns = host_nanoseconds();
  ++waiters_;
  for (bool expired = false; !letter.ended && !expired;) {
    Backoff backoff(crowded_);
    for (bool worried = false; !expired && !drive(worried) && !letter.ended;) {
      worried = backoff.pause();
      if (worried && is_interrupted(began_ns)) {
        pairing_.group().alarm->raise(interruption(pairing_.group().roster));
      }
      expired = until != Clock::time_point::max() && Clock::now() >= until;
    }
  }
  --waiters_;
  return letter.ended;
}

void Courier::await_pending(bool recvs_too, Clock::duration timeout) {
  std::vector<LetterPtr> letters;
  {
    const auto lock = cut_in();
    std::ranges::copy_if(pending_, std::back_inserter(letters),
                         [&](const LetterPtr& letter) { return letter->sends || recvs_too; });
  }
  for (const LetterPtr& letter : letters) {
    watch(letter, timeout);
    await(*letter);
  }
}

void Courier::mind(const std::function<void()>& callback) {
  minder_.mind(callback, kStall, [this] { return drive(/*worried=*/true); });
}

Traffic Courier::traffic() {
  const auto lock = cut_in();
  return mailbox_.traffic();
}

// One living rank is enough for a recv from anyone, so this stops at the first.
std::set<int> Courier::find_strangers_gone(const BoundedStore& store) {
  const Meeting& group = pairing_.group();
  auto lock = cut_in();
  std::set<int> gone = strangers_gone_;
  if (!mailbox_.wants_anyone() || Clock::now() < greater(next_vigil_, last_move_ + kVigilPeriod)) {
    return gone;
  }
  next_vigil_ = Clock::now() + kVigilPeriod;
  for (int rank = 0; rank < group.roster.size(); ++rank) {
    if (rank != group.roster.rank && !gone.contains(rank) && !mailbox_.is_connected(rank)) {
      lock.unlock();
      if (!group.find_deserters(store, {rank})) {
        break;
      }
      gone.insert(rank);
      lock.lock();
    }
  }
  return gone;
}

// A rank that knocks may be the one that a recv from anyone, or a cycle of blocked sends, waits for.
void Courier::answer_knocks() {
  const Meeting& group = pairing_.group();
  const BoundedStore store(group.store, group.roster.group, [this] { return closed_.load(); });
  std::vector<int> callers;
  try {
    const std::set<int> gone = find_strangers_gone(store);
    callers = pairing_.new_callers(store);
    const auto lock = cut_in();
    strangers_gone_ = gone;
  } catch (const std::exception&) {
    // Without a store nobody can knock, and the links that exist do not need it.
    door_is_gone_ = true;
  }
  attend(cut_in(), [&] {
    for (const int peer : callers) {
      link(peer);
    }
  });
}

void Courier::serve(const std::function<void()>& on_thread) {
  pthread_setname_np(pthread_self(), "crossdock-mail");
  on_thread();
  Clock::time_point next_look;
  Backoff backoff(/*crowded=*/true);
  bool worried = false;
  while (!closed_) {
    std::unique_lock lock(mutex_);
    const auto now = Clock::now();
    const Clock::duration quiet = now - last_move_;
    if (pending_.empty()) {
      asleep_ = quiet > kLinger;
      posted_.wait_for(lock, asleep_ ? 1h : kNap,
                       [&, slept = asleep_] { return closed_ || slept != asleep_; });
      backoff = Backoff(/*crowded=*/true);
      continue;
    }
    const bool expects_callers = !mailbox_.is_connected_to_all() && !door_is_gone_ &&
                                 (mailbox_.wants_anyone() || (pending_sends_ > 0 && quiet > kStall));
    lock.unlock();
    if (expects_callers && now >= next_look) {
      answer_knocks();
      next_look = Clock::now() + std::clamp<Clock::duration>(quiet / 8, 2ms, kRarestLookAtDoor);
    }
    if (waiters_ > 0) {
      std::this_thread::sleep_for(std::clamp<Clock::duration>(quiet / 32, kNap, 1ms));
    } else if (drive(std::exchange(worried, false))) {
      backoff = Backoff(/*crowded=*/true);
    } else {
      worried = backoff.pause();
    }
  }
}

}  // namespace crossdock::cpu
