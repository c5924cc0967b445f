#include "core/atlas.h"

#include <map>
#include <vector>

#include "core/error.h"

namespace crossdock {

Atlas::Atlas(std::span<const std::string> places) : ranks_(static_cast<int>(places.size())) {
  std::map<std::string, size_t> numbers;
  std::vector<std::vector<int16_t>> members;
  for (int rank = 0; rank < ranks_; ++rank) {
    const size_t host = numbers.try_emplace(places[rank], numbers.size()).first->second;
    members.resize(numbers.size());
    members[host].push_back(static_cast<int16_t>(rank));
    most_seats_ = greater(most_seats_, static_cast<int>(members[host].size()));
  }
  hosts_ = static_cast<int>(members.size());
  if (ranks_ > kMaxRanks || hosts_ > kMaxHosts || most_seats_ > kMaxSeats) {
    throw Error(text("a crossdock group has at most ", kMaxRanks, " ranks, ", kMaxHosts, " hosts and ",
                     kMaxSeats, " ranks on a host, not ", ranks_, ", ", hosts_, " and ", most_seats_));
  }
  int16_t position = 0;
  for (int host = 0; host < hosts_; ++host) {
    first_[host + 1] = static_cast<int16_t>(position + members[host].size());
    for (const int16_t rank : members[host]) {
      const auto seat = static_cast<int16_t>(position % seats(host));
      entries_[rank] = {position, static_cast<int16_t>(host), seat};
      seated_[first_[host] + seat] = rank;
      positioned_[position++] = rank;
    }
    most_lanes_ = greater(most_lanes_, lanes(host));
    most_lane_seats_ = greater(most_lane_seats_, lanes(host) * seats(host));
  }
}

}  // namespace crossdock
