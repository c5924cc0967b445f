#include "transport/mesh.h"

#include <fcntl.h>

#include <algorithm>
#include <random>

namespace crossdock {
namespace {

// Each rank watches this many others at a time, starting with the next.
constexpr int kWatchedAtOnce = 32;

// What a rank tells the others through the store. The version comes first in every version.
struct Card {
  std::string version;
  std::string host_id;
  std::string address;
  Locator locator;

  [[nodiscard]] std::string print() const { return join({version, host_id, address, print_bytes(locator)}); }

  static Card parse(const std::string& printed) {
    const auto parts = split(printed, 4);
    return {parts[0], parts[1], parts[2], parse_bytes<Locator>(parts[3])};
  }
};

std::string fresh_address() {
  std::random_device random;
  return text("crossdock-", std::hex, random(), random(), random(), random());
}

std::string greeting(const std::string& address, int seat) { return text(address, " ", seat); }

}  // namespace

Mesh::Mesh(Meeting meeting) : meeting_(std::move(meeting)), deadline_(Clock::now() + meeting_.timeout) {
  const std::string address = fresh_address();
  const Descriptor listener = listen_on(address);
  const std::vector<std::string> addresses = meet(address);
  sockets_.resize(addresses.size());
  for (int peer = 0; peer < seat(); ++peer) {
    sockets_[peer] = connect_to(addresses[peer]);
    if (!sockets_[peer]) {
      fail_for_lack_of(peer);
    }
    send_message(sockets_[peer], greeting(addresses[peer], seat()));
  }
  admit(listener, address);
}

BoundedStore Mesh::store() const {
  return {meeting_.store, roster().group, [this] {
            note_wait("set-up, on the store", Atlas::kNobody);
            return Clock::now() >= deadline_ || alarm().is_raised() || meeting_.abandoned() ||
                   is_interrupted(began_ns_);
          }};
}

void Mesh::note_wait(const char* what, int peer) const {
  if (!meeting_.is_pair) {
    meeting_.lookout->journal().note(
        {what, peer == Atlas::kNobody ? -1 : roster().global_ranks[peer], host_nanoseconds() - began_ns_});
  }
}

// The last rank to come joins all values into one, so each of the others makes a few short requests.
std::vector<std::string> Mesh::collect_in_store(const std::string& bytes) {
  const BoundedStore store = this->store();
  const std::string prefix = text(meeting_.key, "/", rounds_++, "/");
  const std::string all = prefix + "all";
  std::vector<std::string> keys(roster().size());
  for (int rank = 0; rank < roster().size(); ++rank) {
    keys[rank] = text(prefix, rank);
  }
  std::optional<std::string> joined;
  auto join_all = [&] { store.set(all, joined.emplace(join(store.get(keys)))); };
  store.set(keys[roster().rank], bytes);
  if (store.increment(prefix + "count") == roster().size()) {
    join_all();
  }
  auto done = [&, started = Clock::now()] {
    if (!joined) {
      joined = store.find(all);
    }
    if (joined) {
      return true;
    }
    if (Clock::now() < deadline_) {
      // Spares a store that many ranks poll for a late one.
      std::this_thread::sleep_for(lesser((Clock::now() - started) / 16, std::chrono::milliseconds(100)));
    } else if (std::ranges::all_of(keys, [&](const std::string& key) { return store.has(key); })) {
      join_all();
    }
    return joined.has_value();
  };
  wait_for({done, [&](int rank) { return !store.has(keys[rank]); }, /*needs_everyone=*/true});
  return split(joined.value_or(""), roster().size());
}

std::vector<std::string> Mesh::collect(const std::string& bytes) {
  if (spans_hosts()) {
    return collect_in_store(bytes);
  }
  std::vector<std::string> values;
  for (Message& message : exchange(bytes)) {
    values.push_back(std::move(message.bytes));
  }
  return values;
}

std::vector<std::string> Mesh::meet(const std::string& address) {
  const Card mine{CROSSDOCK_VERSION, meeting_.host_id, address, meeting_.lookout->locator()};
  std::vector<Card> cards;
  for (const std::string& printed : collect_in_store(mine.print())) {
    cards.push_back(Card::parse(printed));
  }
  for (int rank = 1; rank < roster().size(); ++rank) {
    if (cards[rank].version != cards[0].version) {
      throw roster().error(text(meeting_.lookout->with_hosts(roster()).describe({0, rank}), " run Crossdock ",
                                cards[0].version, " and ", cards[rank].version),
                           {0, rank});
    }
  }
  std::vector<std::string> places;
  for (const Card& card : cards) {
    places.push_back(meeting_.apart ? card.address : text(card.locator.machine, " ", card.host_id));
    meeting_.roster.hosts.push_back(card.locator.host_name());
    meeting_.lookout->learn(card.locator);
    one_machine_ = one_machine_ && card.locator.machine == mine.locator.machine;
  }
  atlas_ = std::make_shared<Atlas>(places);
  std::vector<std::string> addresses(atlas_->seats(atlas_->host_of(roster().rank)));
  for (int seat = 0; seat < std::ssize(addresses); ++seat) {
    addresses[seat] = cards[rank_in(seat)].address;
  }
  return addresses;
}

void Mesh::admit(const Descriptor& listener, const std::string& address) {
  std::vector<Descriptor> strangers;
  auto identify = [&](Descriptor& stranger) {
    const auto message = receive_message(stranger);
    if (!message) {
      return;
    }
    int peer = seat() + 1;
    while (peer < seats() && message->bytes != greeting(address, peer)) {
      ++peer;
    }
    Descriptor socket = std::exchange(stranger, {});
    if (peer < seats() && !sockets_[peer]) {
      sockets_[peer] = std::move(socket);
    }
  };
  auto is_missing = [&](int rank) {
    const int peer = atlas_->seat_of(rank);
    return atlas_->host_of(rank) == atlas_->host_of(roster().rank) && peer > seat() && !sockets_[peer];
  };
  auto done = [&] {
    while (Descriptor stranger = accept_from(listener)) {
      strangers.push_back(std::move(stranger));
    }
    for (Descriptor& stranger : strangers) {
      identify(stranger);
    }
    std::erase_if(strangers, [](const Descriptor& stranger) { return !stranger; });
    return std::all_of(sockets_.begin() + seat() + 1, sockets_.end(),
                       [](const Descriptor& socket) { return !!socket; });
  };
  wait_for({done, is_missing});
}

void Mesh::open_beacon(const Address& address) {
  require([&] { meeting_.lookout->publish(store(), address); });
  for (const Locator& locator : gather(meeting_.lookout->locator())) {
    meeting_.lookout->learn(locator);
  }
}

void Mesh::wait_for(const Awaited& awaited) {
  // A reason to give up counts only after one more look: a rank may have done its part just before it left.
  for (Backoff backoff(/*crowded=*/true);; backoff.pause()) {
    if (meeting_.abandoned()) {
      deadline_ = Clock::now();
    }
    const bool late = Clock::now() >= deadline_;
    if (awaited.done()) {
      doom_.reset();
      return;
    }
    if (const auto error = alarm().error(); error || doom_) {
      fail(error ? *error : *doom_);
    }
    if (is_interrupted(began_ns_)) {
      fail(interruption(roster()));
    }
    std::vector<int> missing;
    for (int rank = 0; late && rank < roster().size(); ++rank) {
      if (awaited.is_missing(rank)) {
        missing.push_back(rank);
      }
    }
    if (!missing.empty()) {
      const Error error = told_failure().value_or(lateness(missing));
      note_wait("set-up", missing[0]);
      fail(error);
    }
    keep_vigil(awaited);
  }
}

// Once all have met, a missing rank may only be a step behind, held up by another.
Error Mesh::lateness(const std::vector<int>& missing) const {
  const bool have_met = atlas_ != nullptr;
  return roster().error(
      text(meeting_.lookout->with_hosts(roster()).describe(missing),
           have_met ? " did not finish the set-up for " : " did not join ", meeting_.occasion,
           " within the timeout of ", std::chrono::duration<double>(meeting_.timeout).count(), " s"),
      missing, have_met ? Doubt::kStalled : Doubt::kLate);
}

void Mesh::keep_vigil(const Awaited& awaited) {
  if (doom_ || Clock::now() < next_vigil_) {
    return;
  }
  std::vector<int> watched;
  int missing = Atlas::kNobody;
  for (int i = 0; i < lesser(kWatchedAtOnce, roster().size()); ++i) {
    const int rank = last_watched_ = (last_watched_ + 1) % roster().size();
    if (rank != roster().rank && (awaited.needs_everyone || awaited.is_missing(rank))) {
      watched.push_back(rank);
      missing = missing == Atlas::kNobody && awaited.is_missing(rank) ? rank : missing;
    }
  }
  note_wait("set-up", missing);
  const std::optional<Error> deserters = meeting_.find_deserters(store(), watched);
  // Read last, because a rank tells before it leaves.
  const std::optional<Error> told = told_failure();
  doom_ = told ? told : deserters;
  next_vigil_ = Clock::now() + kVigilPeriod;
}

bool Mesh::is_called_off() {
  keep_vigil({nullptr, [](int /*rank*/) { return false; }, /*needs_everyone=*/true});
  return doom_ || alarm().is_raised() || meeting_.abandoned() || is_interrupted(began_ns_);
}

std::optional<Error> Mesh::told_failure() const {
  try {
    return parse_error(store().find(meeting_.key + "/failure").value_or(""));
  } catch (const std::exception&) {
    // The store may have ended with a rank that needed it no more.
    return std::nullopt;
  }
}

void Mesh::fail(const Error& error) {
  const Error first = meeting_.is_pair ? error : meeting_.fail(error);
  try {
    store().set(meeting_.key + "/failure", print_error(first));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the others have lost the store too
  }
  throw Error(first);
}

void Mesh::fail_for_lack_of(int seat) {
  const int peer = rank_in(seat);
  fail(told_failure().value_or(
      roster().error(text(roster().describe({peer}), " exited, gave up or runs as another user while ",
                          meeting_.occasion, " needed it"),
                     {peer}, Doubt::kDeparted)));
}

std::vector<Message> Mesh::exchange(const std::string& bytes, int attachment) {
  const int size = seats();
  const int me = seat();
  std::vector<Message> messages(size);
  messages[me].bytes = bytes;
  if (attachment >= 0) {
    messages[me].attachment = Descriptor(checked(fcntl(attachment, F_DUPFD_CLOEXEC, 0), "dup"));
  }
  // In rounds, because the kernel limits how many descriptors one user has in flight.
  for (int step = 1; step < size; ++step) {
    // The prefix tells an empty message from a closed socket.
    send_message(sockets_[(me + step) % size], "+" + bytes, attachment);
    const int peer = (me + size - step) % size;
    std::optional<Message> message;
    wait_for({[&] { return (message = receive_message(sockets_[peer])).has_value(); },
              [&](int rank) { return rank == rank_in(peer); }});
    if (!message || message->bytes.empty()) {
      fail_for_lack_of(peer);
    }
    messages[peer] = {message->bytes.substr(1), std::move(message->attachment)};
  }
  return messages;
}

std::optional<Error> Mesh::attempt(const std::function<void()>& step) {
  std::string problem;
  try {
    step();
  } catch (const std::exception& error) {
    problem = error.what();
  }
  const std::vector<std::string> problems = collect(problem);
  std::vector<int> failed;
  for (int rank = 0; rank < roster().size(); ++rank) {
    if (!problems[rank].empty()) {
      failed.push_back(rank);
    }
  }
  if (failed.empty()) {
    return std::nullopt;
  }
  return roster().error(text("on ", roster().describe({failed[0]}), ", ", problems[failed[0]]), failed);
}

void Mesh::require(const std::function<void()>& step) {
  if (const auto error = attempt(step)) {
    throw SharedError(*error);
  }
}

}  // namespace crossdock
