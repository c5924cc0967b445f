#pragma once

#include "algorithms/lanes.h"
#include "algorithms/pipeline.h"
#include "algorithms/spreading.h"

namespace crossdock {

// Dispatch on one host. A rank copies each token once into its ring. Every rank reads the tokens that
// it needs, once, and stores them in their final rows.
class Dispatch : public Spreading {
 public:
  // A writer that quantizes needs a longer lead.
  Dispatch(const Geometry& geometry, const Arguments& arguments)
      : Dispatch(geometry, arguments, arguments.scales.quantizer.is_on() ? 4 : 1) {}

  Dispatch(const Geometry& geometry, const Arguments& arguments, uint32_t ring_factor)
      : Spreading(geometry, arguments) {
    const uint32_t slot = chunks_.slot_bytes();
    const Flight flight = geometry.flight(geometry.ring.times(ring_factor), slot, 1, chunks_.bound());
    ring_ = {geometry.layout.payload(), slot, flight.depth};
    pipeline_ = {chunks_.count(), flight.lag, {1, static_cast<uint32_t>(geometry.ranks())}};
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
    const RowChunk chunk = chunks_.at(task.chunk, reach);
    const bool publishes = task.stage == 0;
    const int owner = ex.everyone().at(task.index, ex.ranks());
    const Turn turn = publishes
                          ? ring_.write(task.chunk, ex.everyone())
                          : ring_.read(task.chunk, {owner, 1}, ring_.next_in_slot(task.chunk) < reach.chunks);
    std::byte* slot = ring_.slot(ex, owner, turn);
    if (!publishes) {
      prepare_pull<kOpen>(ex, chunk, owner, [&](int token) { return chunks_.row_in(slot, token); });
    }
    if (!turn.begin(ex)) {
      return false;
    }
    if (publishes) {
      publish<kOpen>(ex, chunk, slot);
    } else {
      if (!kScaled && labelled_ && !reach.refused) {
        learn_rows</*kFar=*/false, kOpen>(ex, chunk, owner,
                                          [&](int i) { return chunks_.notes_in<Label>(slot)[i]; });
      }
      spread<kScaled, kOpen>(ex, chunk, [&](int token) { return chunks_.scales_in(slot, token); });
    }
    turn.end(ex);
    return true;
  }

  template <bool kOpen, class Executor>
  CROSSDOCK_SHARED void publish(Executor& ex, const RowChunk& chunk, std::byte* slot) const {
    const Plan& plan = a_.plan;
    const int tokens = chunk.tokens_below(plan.tokens);
    for_lanes(ex, chunk.tokens * plan.top_k, [&](int i) {
      Label label = Label::nowhere();
      if (i < tokens * plan.top_k) {
        const int position = (chunk.first_token * plan.top_k) + i;
        const Choice choice = plan.choices[position];
        const bool crosses = choice.turn != Choice::kNoTurn && choice.rank != ex.rank();
        ex.peer_bytes_sent += crosses ? chunk.bytes : 0;
        if (labelled_ && choice.expert != Choice::kNowhere) {
          label = label_for(choice, position);
        }
      }
      if (labelled_) {
        chunks_.notes_in<Label>(slot)[i] = label;
      }
    });
    load_tokens<kOpen>(
        ex, chunk, tokens, [&](int token) { return chunks_.row_in(slot, token); },
        [&](int token) { return chunks_.scales_in(slot, token); },
        [&](std::byte* to, const std::byte* from, uint32_t bytes) {
          ex.copy(to, from, bytes, {Place::kTensor, Place::kRing});
        });
  }

  Ring ring_;
  Pipeline<2> pipeline_;
};

// The backward of a weighted combine. As a job of its own, its registers do not slow Dispatch's kernel.
struct ScaledDispatch : Dispatch {
  // A reader that scales keeps its slot several times as long.
  ScaledDispatch(const Geometry& geometry, const Arguments& arguments) : Dispatch(geometry, arguments, 3) {}

  template <class Executor>
  CROSSDOCK_SHARED bool run(Executor& ex, uint32_t ticket) const {
    return Dispatch::run</*kScaled=*/true>(ex, ticket);
  }
};

}  // namespace crossdock
