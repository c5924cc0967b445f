#include "backend/fusion.h"

#include <ATen/ops/empty.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <deque>

namespace crossdock {
namespace {

// Beyond this, the two copies cost more than an operation does.
constexpr uint64_t kLongestFused = 512 * kKiB;
constexpr size_t kMostFused = 256;

// By what every rank sees alike.
bool can_fuse(const Request& a, const Request& b) {
  auto is_short = [](const Request& request) {
    return request.signature().elements * request.example().itemsize() <= kLongestFused &&
           request.sent().is_even() && request.received().is_even();
  };
  return a.example().dtype() == b.example().dtype() && is_short(a) && is_short(b);
}

// One side of all the requests, side by side in a row for each peer, or in one for all.
class Packed {
 public:
  Packed(std::span<const Operation* const> parts, Spans Operation::* side, int ranks, at::Device device,
         const Packed* in_place) {
    uint32_t rows = 1;
    for (const Operation* part : parts) {
      spans_.first.bytes += (part->*side).first.bytes;
      rows = (part->*side).stride != 0 ? ranks : rows;
    }
    const uint64_t pitch = spans_.first.bytes;
    buffer_ = in_place != nullptr
                  ? in_place->buffer_
                  : at::empty({static_cast<int64_t>(rows * pitch)}, at::dtype(at::kByte).device(device));
    std::byte* next = spans_.first.data = span_of(buffer_).data;
    spans_.stride = rows > 1 ? static_cast<int64_t>(pitch) : 0;
    for (const Operation* part : parts) {
      const Span span = (part->*side).first;
      const auto bytes = static_cast<uint32_t>(span.bytes);
      copies_.push_back({span.data, next, bytes, static_cast<uint32_t>(pitch), rows});
      next += bytes;
    }
  }

  [[nodiscard]] const Spans& spans() const { return spans_; }
  [[nodiscard]] std::span<const Packing> copies() const { return copies_; }

 private:
  at::Tensor buffer_;
  Spans spans_;
  std::vector<Packing> copies_;
};

void fuse(std::span<const Request> requests, Engine& engine) {
  const Geometry& geometry = engine.geometry();
  std::deque<Request::Staged> parts;
  Signature signature = requests[0].signature();
  signature.elements = 0;
  std::vector<const Operation*> operations;
  uint64_t bytes = 0;
  size_t sizes = 0;
  for (const Request& request : requests) {
    operations.push_back(&parts.emplace_back(request, geometry.ranks(), geometry.atlas != nullptr).operation);
    bytes += operations.back()->sent.first.bytes;
    signature.elements += request.signature().elements;
    sizes = c10::hash_combine(sizes, request.signature().elements);
  }
  const Reduction reduction = parts[0].reduction();
  signature.experts = static_cast<uint16_t>(requests.size());
  signature.routing = static_cast<uint32_t>(sizes ^ (sizes >> 24) ^ (sizes >> 48));

  if (const auto bundle = Bundle::of(geometry, operations, reduction)) {
    const Spans lengths{.first = {nullptr, bytes}};
    engine.run({signature, lengths, lengths}, *bundle);
  } else {
    const at::Device device = requests[0].example().device();
    const Packed sent(operations, &Operation::sent, geometry.ranks(), device, nullptr);
    const Packed received(operations, &Operation::received, geometry.ranks(), device,
                          signature.kind == Kind::kAllReduce ? &sent : nullptr);
    const Operation operation{signature, sent.spans(), received.spans()};
    engine.pack(sent.copies(), /*unpacks=*/false);
    engine.run(operation, choose_algorithm(geometry, operation, reduction));
    engine.pack(received.copies(), /*unpacks=*/true);
  }
  for (const Request::Staged& part : parts) {
    part.deliver();
  }
}

}  // namespace

void perform_together(std::span<const Request> requests, Engine& engine) {
  while (!requests.empty()) {
    size_t count = 1;
    while (count < lesser(requests.size(), kMostFused) && can_fuse(requests[0], requests[count])) {
      ++count;
    }
    count > 1 ? fuse(requests.first(count), engine) : requests[0].perform(engine);
    requests = requests.subspan(count);
  }
}

}  // namespace crossdock
