#include "core/printing.h"

#include <iterator>

namespace crossdock {

std::string join(const std::vector<std::string>& parts) {
  std::string joined;
  for (const std::string& part : parts) {
    joined += text(part.size(), ":", part);
  }
  return joined;
}

std::vector<std::string> split(const std::string& joined, size_t count) {
  std::vector<std::string> parts(count);
  std::istringstream in(joined);
  size_t size = 0;
  for (std::string& part : parts) {
    if (in >> size && in.ignore()) {
      part.resize(lesser(size, joined.size()));
      in.read(part.data(), std::ssize(part));
    }
  }
  return parts;
}

std::string print_error(const std::optional<Error>& error) {
  if (!error) {
    return "";
  }
  std::string ranks;
  for (const int rank : error->ranks()) {
    ranks += text(rank, " ");
  }
  return text(ranks, "\n", error->what());
}

std::optional<Error> parse_error(const std::string& printed) {
  if (printed.empty()) {
    return std::nullopt;
  }
  const size_t line_end = printed.find('\n');
  std::istringstream ranks(printed.substr(0, line_end));
  return Error(printed.substr(line_end + 1), {std::istream_iterator<int>(ranks), {}});
}

}  // namespace crossdock
