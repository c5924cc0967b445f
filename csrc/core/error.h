#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace crossdock {

// A failure of the group, as opposed to a bad argument. Python sees it as crossdock.Error.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, std::vector<int> ranks = {})
      : std::runtime_error(message), ranks_(std::move(ranks)) {}

  // The global ranks at fault.
  [[nodiscard]] const std::vector<int>& ranks() const { return ranks_; }

 private:
  std::vector<int> ranks_;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

}  // namespace crossdock
