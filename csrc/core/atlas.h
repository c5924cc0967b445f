// Which ranks share a host, and through whom they reach the other hosts.
//
// A rank has a seat on its own host, and a gateway on every host: the rank whose window takes what it
// sends there. Where hosts are alike that is the rank in the same seat, so traffic keeps to its rail.
// Otherwise a host's ranks share the work evenly. A rank is its own gateway at home. Those whom a
// gateway serves are its wards, and each has a lane there.
#pragma once

#include <array>
#include <span>
#include <string>

#include "core/limits.h"

namespace crossdock {

class Atlas {
 public:
  static constexpr int kNobody = -1;

  // Ranks with equal texts share a host. Hosts are numbered by their lowest rank. Throws Error past the
  // limits.
  explicit Atlas(std::span<const std::string> places);

  [[nodiscard]] constexpr int ranks() const { return ranks_; }
  [[nodiscard]] constexpr int hosts() const { return hosts_; }
  [[nodiscard]] constexpr int host_of(int rank) const { return entries_[rank].host; }
  [[nodiscard]] constexpr int seat_of(int rank) const { return entries_[rank].seat; }
  [[nodiscard]] constexpr int seats(int host) const { return first_[host + 1] - first_[host]; }
  // The ranks on earlier hosts.
  [[nodiscard]] constexpr int before(int host) const { return first_[host]; }
  [[nodiscard]] constexpr int member(int host, int seat) const { return seated_[first_[host] + seat]; }

  [[nodiscard]] constexpr int gateway(int rank, int host) const {
    return member(host, entries_[rank].position % seats(host));
  }
  [[nodiscard]] constexpr int lane(int rank, int host) const { return entries_[rank].position / seats(host); }
  [[nodiscard]] constexpr int lanes(int host) const { return ceil_div(ranks_, seats(host)); }
  // A gateway's last lane may have nobody.
  [[nodiscard]] constexpr int ward(int gateway, int lane) const {
    const int position = (lane * seats(host_of(gateway))) + seat_of(gateway);
    return position < ranks_ ? positioned_[position] : kNobody;
  }

  [[nodiscard]] constexpr int most_seats() const { return most_seats_; }
  [[nodiscard]] constexpr int most_lanes() const { return most_lanes_; }
  // The most that any host has of lanes times seats, which is less than twice the ranks.
  [[nodiscard]] constexpr int most_lane_seats() const { return most_lane_seats_; }

 private:
  // A position counts the ranks host by host.
  struct Entry {
    int16_t position;
    int16_t host;
    int16_t seat;
  };

  int ranks_;
  int hosts_ = 0;
  int most_seats_ = 0;
  int most_lanes_ = 0;
  int most_lane_seats_ = 0;
  std::array<Entry, kMaxRanks> entries_{};
  std::array<int16_t, kMaxRanks> positioned_{};
  std::array<int16_t, kMaxRanks> seated_{};
  std::array<int16_t, kMaxHosts + 1> first_{};
};

}  // namespace crossdock
