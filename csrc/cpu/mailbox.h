#pragma once

#include <deque>
#include <map>
#include <set>

#include "algorithms/way.h"
#include "cpu/engine.h"

namespace crossdock::cpu {

// One send or recv.
struct Letter {
  static constexpr int kAnyone = -1;

  bool sends = false;
  int peer = kAnyone;  // of a recv from anyone, the sender once it is known
  Envelope envelope{};
  Span span;
  std::function<void(int peer, const std::exception_ptr& error)> on_end;

  // The courier's.
  std::atomic<bool> ended = false;
  std::optional<Clock::time_point> deadline;  // from the time that somebody waits for it
  std::chrono::nanoseconds timeout{};

  // The mailbox's.
  uint64_t chunks_moved = 0;
  uint64_t last_command = 0;
};

using LetterPtr = std::shared_ptr<Letter>;

// Matches a rank's recvs with what arrives, by sender and tag and else in order, and moves the chunks of
// its letters. It never waits, and is for one thread at a time.
class Mailbox {
 public:
  // Of one sender, what may be taken in just to break a cycle of blocked sends.
  static constexpr uint64_t kMostHeldBytes = 64 * kMiB;

  explicit Mailbox(const Meeting& group) : roster_(group.roster), lookout_(group.lookout) {}

  void connect(int peer, std::shared_ptr<Engine> engine);
  void disconnect() { correspondents_.clear(); }
  [[nodiscard]] bool is_connected(int peer) const { return engine(peer) != nullptr; }
  [[nodiscard]] bool is_connected_to_all() const { return connections_ + 1 == roster_.size(); }

  // These throw Error where a sender and a receiver disagree. `stalled`: nothing has moved for a while.
  void post(const LetterPtr& letter);
  bool step(bool stalled);

  [[nodiscard]] bool wants_anyone() const { return wanted_from_anyone_ > 0; }
  // Whether all who could end this letter have left. A step may still find what they sent.
  [[nodiscard]] bool is_deserted(const Letter& letter, const std::set<int>& strangers_gone) const;
  [[nodiscard]] Error failure_of(const Letter& letter, Cause cause, Envelope found = {}) const;

  [[nodiscard]] Traffic traffic() const;

  std::vector<LetterPtr> take_finished() { return std::exchange(finished_, {}); }

 private:
  // A message that no recv had asked for.
  struct Held {
    Letter letter;
    std::unique_ptr<std::byte[]> bytes;  // NOLINT(modernize-avoid-c-arrays)
    bool whole = false;
    LetterPtr heir;
  };

  struct Correspondent {
    std::shared_ptr<Engine> engine;
    Context context{};
    Way out;
    Way in;
    uint64_t sent = 0;
    uint64_t received = 0;
    std::deque<LetterPtr> outgoing;
    std::deque<LetterPtr> leaving;  // with the proxy
    LetterPtr incoming;
    std::shared_ptr<Held> holding;  // whose letter `incoming` is
    uint64_t held_bytes = 0;
    int wanted = 0;
  };

  bool send_next(Correspondent& to);
  bool receive_next(int peer, Correspondent& from, bool stalled);
  // A chunk that is ready, and perhaps some after it. Returns whether those were the letter's last.
  bool move_chunks(Correspondent& other, const Way& way, uint64_t& position, Letter& letter);
  // The earliest recv that takes this message, or null.
  LetterPtr take_wanted(int peer, Envelope envelope);
  void match(Letter& recv, int peer, Envelope sent) const;
  [[nodiscard]] Engine* engine(int peer) const;
  std::shared_ptr<Held> hold(int peer, Envelope envelope);
  void hand_over(const Held& held);
  int& wanted_from(int peer);

  Roster roster_;
  std::shared_ptr<Lookout> lookout_;
  std::map<int, Correspondent> correspondents_;
  // By tag, and then oldest first.
  std::multimap<int32_t, LetterPtr> wanted_;
  std::multimap<int32_t, std::shared_ptr<Held>> held_;
  int connections_ = 0;
  int wanted_from_anyone_ = 0;
  std::vector<LetterPtr> finished_;
  Workspace workspace_{};
  Crew crew_{roster_.size()};
};

}  // namespace crossdock::cpu
