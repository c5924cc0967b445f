#pragma once

#include <optional>

#include "algorithms/direct.h"

namespace crossdock {

// Several short collectives of one kind as one direct operation, each in its own stretch of the packets.
class Bundle {
 public:
  static constexpr size_t kMostParts = 32;

  // The parts have no tables. Nothing, where they do not fit or one hop would not pay.
  static std::optional<Bundle> of(const Geometry& geometry, std::span<const Operation* const> parts,
                                  Reduction reduction) {
    uint64_t bytes = 0;
    const Operation* longest = parts[0];
    for (const Operation* part : parts) {
      bytes += round_up(part->sent.first.bytes, kVectorBytes);
      longest = part->sent.first.bytes > longest->sent.first.bytes ? part : longest;
    }
    const bool fits =
        parts.size() <= kMostParts && Direct::takes_one_hop(geometry, longest->signature.kind, bytes);
    return fits ? std::optional(Bundle(geometry, parts, *longest, reduction)) : std::nullopt;
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return count_.value() * direct_.tasks(); }
  [[nodiscard]] static constexpr uint32_t leading_bytes() { return 0; }
  [[nodiscard]] constexpr uint32_t packets_per_task(int ranks) const {
    return direct_.packets_per_task(ranks);
  }

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t task) const {
    const Part& part = parts_[task % count_];
    return direct_.run_tile<true>(ex, Rows{part.sent, part.bytes, scatters_},
                                  Rows{part.received, part.bytes, gathers_}, task / count_, part.offset);
  }

  template <class Visit>
  CROSSDOCK_SHARED void for_each_result(const Context& context, Visit visit) const {
    for (uint32_t i = 0; i < count_.value(); ++i) {
      visit(Span{parts_[i].received, uint64_t{parts_[i].bytes} * (gathers_ ? context.layout.ranks() : 1)});
    }
  }

 private:
  struct Part {
    std::byte* sent;
    std::byte* received;
    uint32_t bytes;
    uint32_t offset;
  };

  struct Rows {
    std::byte* first;
    uint32_t bytes;
    bool one_each;

    CROSSDOCK_SHARED Span operator[](int peer) const {
      return {first + (one_each ? bytes * peer : 0), bytes};
    }
  };

  Bundle(const Geometry& geometry, std::span<const Operation* const> parts, const Operation& longest,
         Reduction reduction)
      : direct_(geometry.with_direct_executors(geometry.direct_executors / parts.size()), longest, reduction,
                geometry.layout.direct_bytes()),
        count_(parts.size()),
        scatters_(longest.signature.kind == Kind::kReduceScatter),
        gathers_(longest.signature.kind == Kind::kAllGather) {
    uint32_t offset = 0;
    for (size_t i = 0; i < parts.size(); ++i) {
      const auto bytes = static_cast<uint32_t>(parts[i]->sent.first.bytes);
      parts_[i] = {parts[i]->sent.first.data, parts[i]->received.first.data, bytes, offset};
      offset += round_up(bytes, kVectorBytes);
    }
  }

  Direct direct_;
  Divisor count_;
  bool scatters_;
  bool gathers_;
  std::array<Part, kMostParts> parts_{};
};

}  // namespace crossdock
