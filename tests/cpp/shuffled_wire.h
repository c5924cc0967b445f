// A network within one process that delays and reorders shipments, and counts them.
#pragma once

#include <cstring>
#include <map>
#include <random>

#include "transport/port.h"

namespace crossdock::test {

struct Traffic {
  uint64_t writes = 0;  // shipments with cargo
  uint64_t notices = 0;
  uint64_t bytes = 0;
};

// Only the proxy touches it while ports exist.
struct Switch {
  struct InFlight {
    int from;
    Notice notice;
    std::vector<iovec> pieces;
    uint32_t to;
  };

  struct End {
    std::span<std::byte> window;
    std::multimap<Clock::time_point, InFlight> incoming;
    Traffic sent;
  };

  std::vector<End> ends;
  std::minstd_rand random{1};
};

class ShuffledWire : public Wire {
 public:
  ShuffledWire(Switch& network, int rank) : network_(network), rank_(rank) {}

  bool ready(int /*peer*/) override {
    refused_ = network_.random() % 8 == 0;
    return !refused_;
  }

  void post(int peer, const Shipment& shipment) override {
    const auto delay =
        std::chrono::microseconds(network_.random() % (network_.random() % 32 == 0 ? 3000 : 100));
    network_.ends[peer].incoming.insert(
        {Clock::now() + delay,
         {rank_, shipment.notice, {shipment.pieces.begin(), shipment.pieces.end()}, shipment.to}});
    Traffic& sent = network_.ends[rank_].sent;
    sent.writes += shipment.bytes > 0 ? 1 : 0;
    sent.notices += 1;
    sent.bytes += shipment.bytes;
  }

  // The source is read as late as can be, to catch a writer that reuses it early.
  bool progress(Receiver& receiver, bool /*woken*/) override {
    Switch::End& end = network_.ends[rank_];
    while (!end.incoming.empty() && end.incoming.begin()->first <= Clock::now()) {
      const Switch::InFlight shipment = end.incoming.extract(end.incoming.begin()).mapped();
      size_t at = shipment.to;
      for (const iovec& piece : shipment.pieces) {
        if (at + piece.iov_len > end.window.size()) {
          throw LinkError(shipment.from, "wrote past the window");
        }
        std::memcpy(&end.window[at], piece.iov_base, piece.iov_len);
        at += piece.iov_len;
      }
      receiver.deliver(shipment.from, shipment.notice);
    }
    return std::exchange(refused_, false) || !end.incoming.empty();
  }

  void say_last_words(const std::string& /*words*/) override {}
  [[nodiscard]] bool flushed() const override { return true; }
  [[nodiscard]] int descriptor() const override { return silent_.descriptor(); }

 private:
  Switch& network_;
  int rank_;
  bool refused_ = false;
  Poller silent_;
};

}  // namespace crossdock::test
