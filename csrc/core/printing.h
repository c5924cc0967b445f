// Values as the bytes that travel between ranks. Parsing takes any input.
#pragma once

#include <optional>

#include "core/error.h"
#include "core/portable.h"

namespace crossdock {

// Any texts, as one.
std::string join(const std::vector<std::string>& parts);
// The first `count` of them; those that are missing are empty.
std::vector<std::string> split(const std::string& joined, size_t count);

// No error is an empty text.
std::string print_error(const std::optional<Error>& error);
std::optional<Error> parse_error(const std::string& printed);

template <class T>
std::string print_bytes(const T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <class T>
T parse_bytes(std::string_view printed) {
  T value{};
  printed.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

}  // namespace crossdock
