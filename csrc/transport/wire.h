// What carries a rank's commands to other hosts. No call blocks, and one thread at a time may call.
#pragma once

#include <sys/uio.h>

#include <span>
#include <stdexcept>
#include <string>

#include "transport/commands.h"

namespace crossdock {

// A write into a peer's window, and the notice that follows it there. Nothing orders one shipment after
// another.
struct Shipment {
  static constexpr int kMostPieces = Cargo::kMostRows;

  Notice notice;
  std::span<const iovec> pieces;  // in this rank's window; they land with no gaps
  uint32_t to;
  uint32_t bytes;
};

// Thrown by a wire that cannot go on.
class LinkError : public std::runtime_error {
 public:
  // `cause` continues "the link to this peer ...".
  LinkError(int peer, const std::string& cause) : std::runtime_error(cause), peer(peer) {}

  int peer;
};

class Wire {
 public:
  class Receiver {
   public:
    virtual ~Receiver() = default;
    // A shipment has landed whole. Its notice has not been checked.
    virtual void deliver(int peer, const Notice& notice) = 0;
    // A peer's last words: a failure or a goodbye.
    virtual void hear(int peer, const std::string& words) = 0;
    // A peer has closed its link, or a shipment could not reach it.
    virtual void lose(int peer) = 0;
  };

  virtual ~Wire() = default;

  // Whether the link to `peer` can take a shipment now. The first call starts to make that link.
  virtual bool ready(int peer) = 0;
  virtual void post(int peer, const Shipment& shipment) = 0;
  // To every peer that has a link, once.
  virtual void say_last_words(const std::string& words) = 0;

  // Sends and receives what it can. `woken`: the descriptor is readable. Returns whether anything moved.
  virtual bool progress(Receiver& receiver, bool woken) = 0;
  // The last words have left the process.
  [[nodiscard]] virtual bool flushed() const = 0;
  // Ending the process now would lose no shipment. With `hurry`, it starts what it takes to find out.
  virtual bool settled(bool /*hurry*/) { return flushed(); }

  [[nodiscard]] virtual int descriptor() const = 0;
  // From now on the descriptor becomes readable if progress() has anything new to do.
  virtual void prepare_to_sleep() {}
};

}  // namespace crossdock
