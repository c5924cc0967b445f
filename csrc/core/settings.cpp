#include "core/settings.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <optional>

#include "core/error.h"
#include "core/limits.h"

namespace crossdock {
namespace {

// One setting as the user gave it.
struct Given {
  std::string source;
  std::string raw;
  std::string value;  // trimmed, in lower case

  [[noreturn]] void refuse(const std::string& wanted) const {
    throw std::invalid_argument(text(source, " must be ", wanted, ", not '", raw, "'"));
  }
};

std::string trimmed(const std::string& raw) {
  const char* blanks = " \t\r\n";
  const size_t first = raw.find_first_not_of(blanks);
  return first == std::string::npos ? "" : raw.substr(first, raw.find_last_not_of(blanks) - first + 1);
}

std::optional<Given> find(const std::map<std::string, std::string>& options, const std::string& name,
                          bool may_be_auto = true) {
  Given given;
  if (const auto option = options.find(name); option != options.end()) {
    given.source = "Options." + name;
    given.raw = option->second;
  } else {
    given.source = "CROSSDOCK_" + name;
    std::ranges::transform(given.source, given.source.begin(), toupper);
    const char* variable = std::getenv(given.source.c_str());
    given.raw = variable != nullptr ? variable : "";
  }
  given.value = trimmed(given.raw);
  std::ranges::transform(given.value, given.value.begin(), [](unsigned char c) { return std::tolower(c); });
  if (given.value.empty() || (may_be_auto && given.value == "auto")) {
    return std::nullopt;
  }
  return given;
}

template <class T>
T choose(const Given& given, const std::map<std::string, T>& choices, const char* wanted) {
  const auto choice = choices.find(given.value);
  if (choice == choices.end()) {
    given.refuse(wanted);
  }
  return choice->second;
}

uint64_t parse_window_size(const Given& given) {
  static const std::map<std::string, int> shifts{{"", 0},     {"b", 0},   {"k", 10},  {"kb", 10},
                                                 {"kib", 10}, {"m", 20},  {"mb", 20}, {"mib", 20},
                                                 {"g", 30},   {"gb", 30}, {"gib", 30}};
  double number = 0;
  const char* end = given.value.data() + given.value.size();
  const char* unit = std::from_chars(given.value.data(), end, number).ptr;
  const auto shift = shifts.find(trimmed({unit, end}));
  const double bytes = shift == shifts.end() ? 0 : std::ldexp(number, shift->second);
  const bool in_range = bytes >= kMinWindowBytes && bytes <= kMaxWindowBytes;
  if (!in_range) {
    given.refuse("a size from 2 MiB to 4 GiB, such as 16MiB or 16777216");
  }
  // GPU memory is shared in pages of this size.
  return round_down(static_cast<uint64_t>(bytes), kMinWindowBytes);
}

int parse_number(const Given& given, int least, int most = INT32_MAX) {
  int number = -1;
  const char* end = given.value.data() + given.value.size();
  if (std::from_chars(given.value.data(), end, number).ptr != end || number < least || number > most) {
    given.refuse(text("a whole number from ", least, most == INT32_MAX ? " up" : text(" to ", most)));
  }
  return number;
}

void read_network_settings(const std::map<std::string, std::string>& options, Settings& settings) {
  if (const auto given = find(options, "network")) {
    settings.network = choose<NetworkChoice>(
        *given, {{"verbs", NetworkChoice::kVerbs}, {"tcp", NetworkChoice::kTcp}}, "auto, verbs or tcp");
  }
  // Names keep their case.
  if (const auto given = find(options, "host_id", /*may_be_auto=*/false)) {
    settings.host_id = trimmed(given->raw);
  }
  if (const auto given = find(options, "ifname")) {
    settings.ifname = trimmed(given->raw);
  }
  if (const auto given = find(options, "nic")) {
    settings.nic = trimmed(given->raw);
  }
  if (const auto given = find(options, "traffic_class")) {
    settings.traffic_class = parse_number(*given, 0, UINT8_MAX);
  }
  if (const auto given = find(options, "service_level")) {
    settings.service_level = parse_number(*given, 0, 15);
  }
  if (const auto given = find(options, "pkey_index")) {
    settings.pkey_index = parse_number(*given, 0, UINT16_MAX);
  }
}

}  // namespace

Settings read_settings(const std::map<std::string, std::string>& options) {
  Settings settings;
  if (const auto given = find(options, "window_size")) {
    settings.window_bytes = parse_window_size(*given);
  }
  if (const auto given = find(options, "num_sms")) {
    settings.num_sms = parse_number(*given, 1);
  }
  if (const auto given = find(options, "peer_access")) {
    settings.peer_access = choose<bool>(
        *given, {{"0", false}, {"false", false}, {"off", false}, {"1", true}, {"true", true}, {"on", true}},
        "auto or 0");
  }
  if (const auto given = find(options, "on_error")) {
    settings.on_error =
        choose<OnError>(*given, {{"exit", OnError::kExit}, {"raise", OnError::kRaise}}, "exit or raise");
  }
  if (const auto given = find(options, "collectives")) {
    settings.collectives = choose<Carrier>(*given, {{"native", Carrier::kNative}, {"nccl", Carrier::kNccl}},
                                           "auto, native or nccl");
  }
  read_network_settings(options, settings);
  return settings;
}

}  // namespace crossdock
