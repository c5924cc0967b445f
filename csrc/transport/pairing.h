#pragma once

#include "transport/mesh.h"

namespace crossdock {

// How two ranks of a group find each other, for send and recv, without the rest.
class Pairing {
 public:
  // Enough slots to keep a link busy. Both ranks of a pair have one such window.
  static constexpr uint64_t kWindowBytes = 6 * kMiB;

  explicit Pairing(Meeting group) : group_(std::move(group)) {
    group_.is_pair = true;
    group_.occasion =
        text("the first send or recv of ", group_.roster.describe({group_.roster.rank}), " with it");
  }

  [[nodiscard]] const Meeting& group() const { return group_; }

  // Knocks at `peer`, and waits until it has done the same here. Returns false once `give_up` says so, and
  // throws Error if the peer has gone.
  [[nodiscard]] bool greet(int peer, const std::function<bool()>& give_up) const;

  // A group of the two, in which the lower rank comes first. `purpose` tells their meetings apart.
  [[nodiscard]] Meeting meeting_with(int peer, const char* purpose) const;

  // What was thrown while the two met, as a failure of the group.
  [[nodiscard]] Error failure(int peer, const std::exception& thrown) const;

  // The ranks that have knocked since the last call. For one thread.
  std::vector<int> new_callers(const BoundedStore& store);

 private:
  Meeting group_;
  int callers_ = 0;
};

}  // namespace crossdock
