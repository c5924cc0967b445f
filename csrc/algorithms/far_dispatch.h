#pragma once

#include "algorithms/far_lanes.h"
#include "algorithms/parcel.h"
#include "algorithms/pipeline.h"
#include "algorithms/spreading.h"

namespace crossdock {

// Dispatch across hosts. A rank copies each token once into its relay, from which each host gets the
// tokens that any of its ranks needs. Those ranks pull them as they would on one host.
class FarDispatch : public Spreading, public Far {
 public:
  FarDispatch(const Geometry& geometry, const Arguments& arguments)
      : Spreading(geometry, arguments),
        note_bytes_(labelled_ ? a_.plan.top_k * sizeof(Label) : 0),
        at_once_(chunks_.tokens_within(geometry.widest_row)) {
    const uint32_t slot = chunks_.slot_bytes();
    const Flight flight = geometry.flight(geometry.ring, slot, geometry.atlas->most_lanes(), chunks_.bound());
    relay_ = Relay({0, slot, flight.depth});
    pipeline_ = {chunks_.count(), flight.lag, {1, static_cast<uint32_t>(geometry.atlas->hosts())}};
  }

  [[nodiscard]] constexpr uint32_t tasks() const { return pipeline_.tasks(); }

  template <bool kScaled = false, class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    return perform<kScaled, /*kOpen=*/false>(ex, pipeline_[ticket],
                                             {chunks_.most_tokens(), pipeline_.chunks()});
  }

 protected:
  template <bool kScaled, bool kOpen, class Executor>
  CROSSDOCK_SHARED bool perform(Executor& ex, Task task, Reach reach) const {
    if (task.stage == 0) {
      return publish<kOpen>(ex, task.chunk, reach);
    }
    const Atlas& atlas = atlas_of(ex);
    const int host = host_before(ex, task.index);
    if (!relay_.await_host(ex, task.chunk, host, [](int /*owner*/) { return true; })) {
      return false;
    }
    CROSSDOCK_NO_UNROLL
    for (int i = 0; i < atlas.seats(host); ++i) {
      pull<kScaled, kOpen>(ex, task.chunk, reach,
                           atlas.member(host, (ex.context.seat + i) % atlas.seats(host)));
    }
    return relay_.release_host(ex, task.chunk, host, reach.chunks);
  }

  // A parcel has each row's scales with it, so that one mask picks both.
  static constexpr std::byte* scales_after(std::byte* row, const RowChunk& chunk) {
    return row + round_up(chunk.bytes, kVectorBytes);
  }

  // The chunk as its parcel has it.
  template <bool kOpen>
  [[nodiscard]] constexpr RowChunk in_parcel(RowChunk chunk) const {
    chunk.bytes = kOpen ? chunks_.with_scales(chunk.bytes) : chunk.bytes;
    return chunk;
  }

  template <bool kOpen, class Executor>
  CROSSDOCK_SHARED bool publish(Executor& ex, uint32_t number, Reach reach) const {
    if (!relay_.await_room(ex, number)) {
      return false;
    }
    const Plan& plan = a_.plan;
    const RowChunk chunk = chunks_.at(number, reach);
    const Parcel parcel =
        Parcel::as_written(relay_.slot(ex, ex.rank(), number), in_parcel<kOpen>(chunk), note_bytes_);
    const int tokens = chunk.tokens_below(plan.tokens);
    // Each top-k slot's host.
    int32_t* hosts = ex.batch().index.data();
    for_lanes(ex, tokens * plan.top_k, [&](int i) {
      const int position = (chunk.first_token * plan.top_k) + i;
      const Choice choice = plan.choices[position];
      hosts[i] = choice.rank != Choice::kNowhere ? atlas_of(ex).host_of(choice.rank) : Atlas::kNobody;
      if (labelled_) {
        parcel.notes<Label>(0)[i] =
            choice.expert != Choice::kNowhere ? label_for(choice, position) : Label::nowhere();
      }
    });
    load_tokens<kOpen>(
        ex, chunk, tokens, [&](int token) { return parcel.row(token); },
        [&](int token) { return scales_after(parcel.row(token), chunk); },
        [&](std::byte* to, const std::byte* from, uint32_t bytes) {
          copy_in_steps(ex, to, from, bytes, {Place::kTensor, Place::kRing});
        });
    return relay_.publish(ex, number, [&](int host) {
      uint32_t mask = 0;
      for (int i = 0; i < tokens * plan.top_k; ++i) {
        mask |= hosts[i] == host ? 1U << (i / plan.per_token) : 0;
      }
      return parcel.cargo(mask);
    });
  }

  template <bool kScaled, bool kOpen, class Executor>
  CROSSDOCK_SHARED void pull(Executor& ex, uint32_t number, Reach reach, int owner) const {
    const RowChunk whole = chunks_.at(number, reach);
    const uint32_t mask = relay_.flags(FlagRow::kRingReady, number).mask(ex, owner);
    const Parcel parcel = Parcel::as_read(relay_.slot(ex, owner, number), in_parcel<kOpen>(whole),
                                          note_bytes_, is_near(ex, owner), mask);
    const bool from_neighbour = atlas_of(ex).gateway(owner, home(ex)) != ex.rank();
    CROSSDOCK_NO_UNROLL
    for (int first = 0; first < whole.tokens; first += at_once_) {
      RowChunk part = whole;
      part.first_token += first;
      part.tokens = lesser(at_once_, whole.tokens - first);
      if (!labelled_ && (mask >> first) % (1U << part.tokens) == 0) {
        continue;
      }
      prepare_pull<kOpen>(ex, part, owner, [&](int token) { return parcel.row(first + token); });
      ex.sync();
      if (!kScaled && labelled_) {
        learn_rows</*kFar=*/true, kOpen>(ex, part, owner, [&](int i) {
          const int token = first + (i / a_.plan.per_token);
          return has_token(mask, token) ? parcel.notes<Label>(token)[i % a_.plan.per_token]
                                        : Label::nowhere();
        });
      }
      for_lanes(ex, from_neighbour ? part.tokens : 0,
                [&](int token) { ex.peer_bytes_sent += ex.batch().count[token] > 0 ? part.bytes : 0; });
      spread<kScaled, kOpen>(ex, part,
                             [&](int token) { return scales_after(parcel.row(first + token), part); });
    }
  }

  uint32_t note_bytes_;
  int at_once_;  // tokens that a mover takes
  Relay relay_;
  Pipeline<2> pipeline_;
};

struct FarScaledDispatch : FarDispatch {
  using FarDispatch::FarDispatch;

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    return FarDispatch::run</*kScaled=*/true>(ex, ticket);
  }
};

}  // namespace crossdock
