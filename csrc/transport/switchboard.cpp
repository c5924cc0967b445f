#include "transport/switchboard.h"

#include <netinet/tcp.h>

#include <algorithm>

#include "core/error.h"
#include "transport/tcp.h"
#include "transport/wire.h"

namespace crossdock {
namespace {

constexpr uint64_t kListener = 0;
// Beyond one for each rank. A real caller greets as soon as it has connected.
constexpr size_t kSpareStrangers = 64;

}  // namespace

Switchboard::Switchboard(const Address& address, int rank)
    : rank_(rank), listener_(listen_for_streams(address)) {
  contact_ = {Address::of_socket(listener_.get()), fresh_secret(), fresh_secret()};
  poller_.watch(listener_.get(), EPOLLIN, kListener);
}

void Switchboard::learn(std::vector<Contact> contacts) {
  contacts_ = std::move(contacts);
  admitted_.resize(contacts_.size());
}

void Switchboard::fail(int peer, int code) const {
  throw LinkError(peer, text("could not be made at ", contacts_[peer].address.describe(), " (",
                             std::generic_category().message(code),
                             "); if that rank is alive, check firewalls and CROSSDOCK_IFNAME"));
}

uint64_t Switchboard::add(Call call, uint32_t events) {
  poller_.watch(call.socket.get(), events, next_number_);
  strangers_ += call.peer < 0 ? 1 : 0;
  calls_.emplace(next_number_, std::move(call));
  return next_number_++;
}

Switchboard::Call Switchboard::hang_up(uint64_t number) {
  Call call = std::move(calls_.extract(number).mapped());
  poller_.forget(call.socket.get());
  strangers_ -= call.peer < 0 ? 1 : 0;
  return call;
}

template <class Open>
Descriptor Switchboard::despite_strangers(Open open) {
  for (;;) {
    Descriptor socket = open();
    const bool out_of_room =
        !socket && (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS);
    if (out_of_room && strangers_ == 0) {
      checked(-1, "cannot open a socket (see ulimit -n)");
    }
    if (out_of_room || (socket && strangers_ >= contacts_.size() + kSpareStrangers)) {
      hang_up(std::ranges::find_if(calls_, [](const auto& call) { return call.second.peer < 0; })->first);
    }
    if (!out_of_room) {
      return socket;
    }
  }
}

void Switchboard::dial(int peer, const Rider& rider) {
  const Contact& contact = contacts_[peer];
  Descriptor socket = despite_strangers([&] { return open_stream(contact.address); });
  if (!socket) {
    fail(peer, errno);
  }
  const int on = 1;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  if (connect(socket.get(), contact.address.get(), contact.address.size()) != 0 && errno != EINPROGRESS) {
    fail(peer, errno);
  }
  add({std::move(socket), peer, {contact.knock, rank_, rider}, 0, true}, EPOLLIN | EPOLLOUT | EPOLLET);
}

void Switchboard::progress(Client& client) {
  poller_.poll([&](uint64_t number, uint32_t /*events*/) {
    if (number == kListener) {
      // One at a time, so that a flood cannot hold the proxy.
      if (auto socket = despite_strangers([&] { return accept_stream(listener_); })) {
        attend(add({std::move(socket), -1}, EPOLLIN), client);
      }
    } else if (calls_.contains(number)) {
      attend(number, client);
    }
  });
}

int Switchboard::listen_to(Call& call) {
  if (call.dialling) {
    // A new socket's buffer takes a greeting whole.
    if (send(call.socket.get(), &call.greeting, sizeof call.greeting, MSG_NOSIGNAL) < 0) {
      return errno;
    }
    call.dialling = false;
  }
  while (call.heard < sizeof call.greeting) {
    const ssize_t bytes = recv(call.socket.get(), reinterpret_cast<char*>(&call.greeting) + call.heard,
                               sizeof call.greeting - call.heard, 0);
    if (bytes <= 0) {
      return bytes == 0 ? ECONNRESET : errno;
    }
    call.heard += bytes;
  }
  return 0;
}

void Switchboard::attend(uint64_t number, Client& client) {
  const int code = listen_to(calls_.at(number));
  if (code == EAGAIN) {
    return;
  }
  Call call = hang_up(number);
  const Greeting& greeting = call.greeting;
  if (call.peer >= 0) {
    if (code != 0 || !same(greeting.secret, contacts_[call.peer].answer)) {
      fail(call.peer, code != 0 ? code : EPROTO);
    }
    client.connected(call.peer, greeting.rider, std::move(call.socket));
  } else if (code == 0 && same(greeting.secret, contact_.knock) && greeting.rank >= 0 &&
             greeting.rank < std::ssize(admitted_) && !admitted_[greeting.rank]) {
    admitted_[greeting.rank] = true;
    const int socket = call.socket.get();
    const Greeting answer{
        contact_.answer, rank_,
        client.admit(static_cast<int>(greeting.rank), greeting.rider, std::move(call.socket))};
    send(socket, &answer, sizeof answer, MSG_NOSIGNAL);
  }
}

}  // namespace crossdock
