// Makes TCP links between a group's ranks, and keeps everybody else out. A link carries traffic one way,
// from the rank that dialled, so two ranks that dial each other at once need no tie-break.
#pragma once

#include <map>

#include "transport/address.h"
#include "transport/poller.h"
#include "transport/secret.h"

namespace crossdock {

// How to reach a rank. It travels through the store.
struct Contact {
  Address address;
  Secret knock;   // which a caller must know
  Secret answer;  // which shows the caller that it has the right number
};

// What else the two ends of a link tell each other.
using Rider = std::array<std::byte, 64>;

class Switchboard {
 public:
  class Client {
   public:
    virtual ~Client() = default;
    // Returns the rider of the answer.
    virtual Rider admit(int peer, const Rider& rider, Descriptor socket) = 0;
    virtual void connected(int peer, const Rider& rider, Descriptor socket) = 0;
  };

  Switchboard(const Address& address, int rank);

  [[nodiscard]] const Contact& contact() const { return contact_; }
  [[nodiscard]] int descriptor() const { return poller_.descriptor(); }
  // By rank. Needed before anything below.
  void learn(std::vector<Contact> contacts);

  // These throw LinkError where a call of this rank's fails.
  void dial(int peer, const Rider& rider);
  void progress(Client& client);

 private:
  struct Greeting {
    Secret secret;
    int64_t rank;
    Rider rider;
  };

  struct Call {
    Descriptor socket;
    int peer;  // negative for a caller who has not yet said
    Greeting greeting{};
    size_t heard = 0;
    bool dialling = false;  // `greeting` is still this rank's
  };

  // Gets a socket from `open`, hanging up on the oldest strangers if there are too many.
  template <class Open>
  Descriptor despite_strangers(Open open);
  void attend(uint64_t number, Client& client);
  // Returns errno's value, zero, or EAGAIN while the greeting is not whole.
  static int listen_to(Call& call);
  uint64_t add(Call call, uint32_t events);
  Call hang_up(uint64_t number);
  [[noreturn]] void fail(int peer, int code) const;

  int rank_;
  Descriptor listener_;
  Contact contact_{};
  std::vector<Contact> contacts_;
  std::vector<bool> admitted_;
  Poller poller_;
  std::map<uint64_t, Call> calls_;  // oldest first
  uint64_t next_number_ = 1;
  size_t strangers_ = 0;
};

}  // namespace crossdock
