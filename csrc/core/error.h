#pragma once

#include <cstdint>
#include <cstdio>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace crossdock {

// Why the ranks that an error names may only be victims of others.
enum class Doubt : uint8_t { kNone, kLate, kStalled, kDeparted };

// A failure of the group, as opposed to a bad argument. Python sees it as crossdock.Error.
class Error : public std::runtime_error {
 public:
  explicit Error(std::string message, std::vector<int> ranks = {}, Doubt doubt = Doubt::kNone)
      : std::runtime_error(""), message_(std::move(message)), ranks_(std::move(ranks)), doubt_(doubt) {}

  [[nodiscard]] const char* what() const noexcept override { return message_.c_str(); }
  // The global ranks at fault.
  [[nodiscard]] const std::vector<int>& ranks() const { return ranks_; }
  [[nodiscard]] Doubt doubt() const { return doubt_; }

 private:
  // Copies go to other threads. Those of the base class share a text, in a way that sanitizers cannot see.
  std::string message_;
  std::vector<int> ranks_;
  Doubt doubt_;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// A line on stderr. Unlike std::println, it does not throw if that is closed.
template <class... Parts>
void say(const Parts&... parts) {
  std::fputs(text(parts..., '\n').c_str(), stderr);
}

// `consequence`, blamed on those who are at fault for `cause`.
inline Error caused_by(const Error& consequence, const Error& cause) {
  return Error(text(consequence.what(), ", after this failure: ", cause.what()), cause.ranks());
}

}  // namespace crossdock
