#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace crossdock {

enum class OnError : uint8_t { kExit, kRaise };

enum class NetworkChoice : uint8_t { kAuto, kVerbs, kTcp };

enum class Carrier : uint8_t { kAuto, kNative, kNccl };

struct Settings {
  uint64_t window_bytes = 0;  // 0: the default for the kind of memory
  int num_sms = 0;            // 0: follow the topology
  bool peer_access = true;
  OnError on_error = OnError::kExit;
  Carrier collectives = Carrier::kAuto;

  NetworkChoice network = NetworkChoice::kAuto;
  std::string host_id;
  std::string ifname;
  std::string nic;
  uint8_t traffic_class = 0;
  uint8_t service_level = 0;
  uint16_t pkey_index = 0;

  // Seams for tests. No variable or public option reaches them.
  bool bulk_copies = true;
  bool loses_peer_writes = false;
  uint64_t first_sequence = 0;
  uint32_t max_depth = 0;    // 0: as deep as the window allows
  uint8_t ack_timeout = 18;  // 4 microseconds times two to this power, which is about a second
};

// Takes each setting from `options`, by its name in crossdock.Options, or else from its CROSSDOCK_
// variable. Throws std::invalid_argument, naming the setting.
Settings read_settings(const std::map<std::string, std::string>& options);

}  // namespace crossdock
