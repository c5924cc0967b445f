#include "transport/mesh.h"

#include <fcntl.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <random>

namespace crossdock {
namespace {

// What a rank tells the others through the store.
struct Card {
  std::string version;
  std::string machine;
  std::string address;
  std::string host;

  [[nodiscard]] std::string print() const { return text(version, "\n", machine, "\n", address, "\n", host); }

  static Card parse(const std::string& printed) {
    Card card;
    std::istringstream lines(printed);
    for (std::string* field : {&card.version, &card.machine, &card.address, &card.host}) {
      std::getline(lines, *field);
    }
    return card;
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

std::string greeting(const std::string& address, int rank) { return text(address, " ", rank); }

}  // namespace

Mesh::Mesh(Meeting meeting)
    : meeting_(std::move(meeting)),
      deadline_(Clock::now() + meeting_.timeout),
      sockets_(meeting_.roster.size()) {
  const std::string address = fresh_address();
  const Descriptor listener = listen_on(address);
  const std::vector<std::string> addresses = meet(address);
  for (int peer = 0; peer < roster().rank; ++peer) {
    sockets_[peer] = connect_to(addresses[peer]);
    if (!sockets_[peer]) {
      throw left(peer);
    }
    send_message(sockets_[peer], greeting(addresses[peer], roster().rank));
  }
  admit(listener, address);
}

std::vector<std::string> Mesh::meet(const std::string& address) {
  Store& store = *meeting_.store;
  std::vector<std::string> keys(roster().size());
  for (int rank = 0; rank < roster().size(); ++rank) {
    keys[rank] = text(meeting_.key, "/", rank);
  }
  const Card mine{CROSSDOCK_VERSION, machine_identity(), address, host_name()};
  store.set(keys[roster().rank], mine.print());
  wait_for([&] {
    if (store.has(keys)) {
      return std::vector<int>{};
    }
    std::vector<int> missing;
    for (int rank = 0; rank < roster().size(); ++rank) {
      // Finding out who is missing costs a request per rank, so it waits for the deadline.
      if (Clock::now() < deadline_ || !store.has({keys[rank]})) {
        missing.push_back(rank);
      }
    }
    return missing;
  });

  std::vector<Card> cards;
  std::vector<std::string> addresses;
  for (const std::string& printed : store.get(keys)) {
    cards.push_back(Card::parse(printed));
    addresses.push_back(cards.back().address);
    meeting_.roster.hosts.push_back(cards.back().host);
  }
  for (int rank = 1; rank < roster().size(); ++rank) {
    if (cards[rank].version != cards[0].version) {
      throw roster().error(text(roster().describe({0, rank}), " run Crossdock ", cards[0].version, " and ",
                                cards[rank].version),
                           {0, rank});
    }
    if (cards[rank].machine != cards[0].machine) {
      throw roster().error(text(roster().describe({0, rank}),
                                " are on different hosts or in different network namespaces; a "
                                "group must stay on one host"),
                           {0, rank});
    }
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
    int peer = roster().rank + 1;
    while (peer < roster().size() && message->bytes != greeting(address, peer)) {
      ++peer;
    }
    Descriptor socket = std::exchange(stranger, {});
    if (peer < roster().size() && !sockets_[peer]) {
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
    for (int peer = roster().rank + 1; peer < roster().size(); ++peer) {
      if (!sockets_[peer]) {
        missing.push_back(peer);
      }
    }
    return missing;
  });
}

void Mesh::wait_for(const std::function<std::vector<int>()>& missing) {
  for (Backoff backoff(/*crowded=*/true);; backoff.pause()) {
    const bool late = Clock::now() >= deadline_;
    const std::vector<int> ranks = missing();
    if (ranks.empty()) {
      return;
    }
    if (meeting_.aborted()) {
      throw roster().error("the group was aborted", {roster().rank});
    }
    if (late) {
      throw roster().error(text(roster().describe(ranks), " did not join the group's first operation within ",
                                std::chrono::duration<double>(meeting_.timeout).count(), " s"),
                           ranks);
    }
  }
}

Error Mesh::left(int peer) const {
  return roster().error(
      text(roster().describe({peer}), " exited, gave up or runs as another user, so no window was made"),
      {peer});
}

std::vector<Message> Mesh::exchange(const std::string& bytes, int attachment) {
  const int size = roster().size();
  const int me = roster().rank;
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
      return message ? std::vector<int>{} : std::vector<int>{peer};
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
  const std::vector<Message> problems = exchange(problem);
  std::vector<int> failed;
  for (int rank = 0; rank < roster().size(); ++rank) {
    if (!problems[rank].bytes.empty()) {
      failed.push_back(rank);
    }
  }
  if (failed.empty()) {
    return std::nullopt;
  }
  return roster().error(text("on ", roster().describe({failed[0]}), ", ", problems[failed[0]].bytes), failed);
}

void Mesh::require(const std::function<void()>& step) {
  if (const auto error = attempt(step)) {
    throw Error(*error);
  }
}

}  // namespace crossdock
