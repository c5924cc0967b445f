#include "transport/mesh.h"

#include <fcntl.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <random>

namespace crossdock {
namespace {

// Any texts, as one.
std::string join(const std::vector<std::string>& parts) {
  std::string joined;
  for (const std::string& part : parts) {
    joined += text(part.size(), ":", part);
  }
  return joined;
}

std::vector<std::string> split(const std::string& joined, size_t count) {
  std::vector<std::string> parts(count);
  std::istringstream in(joined);
  size_t size = 0;
  for (std::string& part : parts) {
    if (in >> size && in.ignore()) {
      part.resize(lesser(size, joined.size()));
      in.read(part.data(), std::ssize(part));
    }
  }
  return parts;
}

// What a rank tells the others through the store.
struct Card {
  std::string version;
  std::string machine;
  std::string host_id;
  std::string address;
  std::string host_name;

  [[nodiscard]] std::string print() const { return join({version, machine, host_id, address, host_name}); }

  static Card parse(const std::string& printed) {
    const auto parts = split(printed, 5);
    return {parts[0], parts[1], parts[2], parts[3], parts[4]};
  }
};

// Equal exactly where abstract sockets reach, whatever the host names say.
std::string machine_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  return boot + std::filesystem::read_symlink("/proc/self/ns/net", ignored).string();
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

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
      throw left(peer);
    }
    send_message(sockets_[peer], greeting(addresses[peer], seat()));
  }
  admit(listener, address);
}

// The last rank to come joins all values into one, so each of the others makes a few short requests.
std::vector<std::string> Mesh::collect_in_store(const std::string& bytes) {
  Store& store = *meeting_.store;
  const std::string prefix = text(meeting_.key, "/", rounds_++, "/");
  const std::string all = prefix + "all";
  auto join_all = [&] {
    std::vector<std::string> keys(roster().size());
    for (int rank = 0; rank < roster().size(); ++rank) {
      keys[rank] = text(prefix, rank);
    }
    store.set(all, join(store.get(keys)));
  };
  store.set(text(prefix, roster().rank), bytes);
  if (store.increment(prefix + "count") == roster().size()) {
    join_all();
  }
  const auto started = Clock::now();
  wait_for([&] {
    std::vector<int> missing;
    if (store.has({all})) {
      return missing;
    }
    if (Clock::now() < deadline_) {
      // Spares a store that many ranks poll for a late one.
      std::this_thread::sleep_for(lesser((Clock::now() - started) / 16, std::chrono::milliseconds(100)));
      return std::vector{roster().rank};
    }
    for (int rank = 0; rank < roster().size(); ++rank) {
      if (!store.has({text(prefix, rank)})) {
        missing.push_back(rank);
      }
    }
    if (missing.empty()) {
      join_all();
    }
    return missing;
  });
  return split(store.get({all})[0], roster().size());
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
  const Card mine{CROSSDOCK_VERSION, machine_identity(), meeting_.host_id, address, host_name()};
  std::vector<Card> cards;
  std::vector<std::string> places;
  for (const std::string& printed : collect_in_store(mine.print())) {
    const Card& card = cards.emplace_back(Card::parse(printed));
    places.push_back(meeting_.apart ? card.address : join({card.machine, card.host_id}));
    meeting_.roster.hosts.push_back(card.host_id.empty() ? card.host_name : card.host_id);
    one_machine_ = one_machine_ && card.machine == mine.machine;
  }
  for (int rank = 1; rank < roster().size(); ++rank) {
    if (cards[rank].version != cards[0].version) {
      throw roster().error(text(roster().describe({0, rank}), " run Crossdock ", cards[0].version, " and ",
                                cards[rank].version),
                           {0, rank});
    }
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
  wait_for([&] {
    while (Descriptor stranger = accept_from(listener)) {
      strangers.push_back(std::move(stranger));
    }
    for (Descriptor& stranger : strangers) {
      identify(stranger);
    }
    std::erase_if(strangers, [](const Descriptor& stranger) { return !stranger; });
    std::vector<int> missing;
    for (int peer = seat() + 1; peer < seats(); ++peer) {
      if (!sockets_[peer]) {
        missing.push_back(rank_in(peer));
      }
    }
    return missing;
  });
}

void Mesh::wait_for(const std::function<std::vector<int>()>& missing) {
  for (Backoff backoff(/*crowded=*/true);; backoff.pause()) {
    if (meeting_.abandoned()) {
      deadline_ = Clock::now();
    }
    const bool late = Clock::now() >= deadline_;
    const std::vector<int> ranks = missing();
    if (ranks.empty()) {
      return;
    }
    alarm().check();
    if (is_interrupted(began_ns_)) {
      throw interruption(roster());
    }
    if (late) {
      throw roster().error(
          text(roster().describe(ranks), " did not join the group's first operation within the timeout of ",
               std::chrono::duration<double>(meeting_.timeout).count(), " s"),
          ranks);
    }
  }
}

Error Mesh::left(int seat) const {
  const int peer = rank_in(seat);
  return roster().error(
      text(roster().describe({peer}), " exited, gave up or runs as another user, so no window was made"),
      {peer});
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
    wait_for([&] {
      message = receive_message(sockets_[peer]);
      return message ? std::vector<int>{} : std::vector<int>{rank_in(peer)};
    });
    if (!message || message->bytes.empty()) {
      throw left(peer);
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
