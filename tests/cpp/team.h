// An executor whose lanes are threads, so that ThreadSanitizer checks the barriers that a GPU needs.
#pragma once

#include <barrier>
#include <random>

#include "cpu/executor.h"

namespace crossdock::test {

struct TeamState {
  explicit TeamState(int lanes) : barrier(lanes), votes(lanes) {}

  std::barrier<> barrier;
  std::vector<uint32_t> votes;
  cpu::Workspace workspace{};
};

class Team : public cpu::Executor {
 public:
  Team(const Context& context, uint64_t sequence, TeamState& state, int lane, uint32_t seed)
      : Executor(context, sequence, state.workspace, {.crowded = true}),
        state_(state),
        lane_(lane),
        random_(seed) {}

  static constexpr uint32_t kWidestCopy = 1024;

  [[nodiscard]] int lane() const { return lane_; }
  [[nodiscard]] int width() const { return static_cast<int>(state_.votes.size()); }
  void sync() { state_.barrier.arrive_and_wait(); }

  // Hundreds of polling threads would keep the proxy off the few cores that there are.
  struct Patience {
    int ranks;
    Backoff backoff{/*crowded=*/true};

    bool pause() {
      if (ranks > 64) {
        std::this_thread::sleep_for(std::chrono::microseconds(30 * ranks));
      }
      return backoff.pause();
    }
  };

  [[nodiscard]] Patience backoff() const { return {ranks()}; }

  bool all(bool vote) {
    state_.votes[lane_] = vote ? 1 : 0;
    sync();
    const bool result = std::ranges::count(state_.votes, 0) == 0;
    sync();
    return result;
  }

  uint32_t claim() {
    if (lane_ == 0) {
      state_.votes[0] = Executor::claim();
    }
    if (random_() % 64 == 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(random_() % 300));
    }
    sync();
    const uint32_t ticket = state_.votes[0];
    sync();
    return ticket;
  }

  uint32_t count_in_order(int key, uint32_t* counters) {
    uint32_t count = 0;
    for (int turn = 0; turn < width(); ++turn) {
      count = turn == lane_ ? Executor::count_in_order(key, counters) : count;
      sync();
    }
    return count;
  }

  void signal(Peers peers, uint32_t offset, uint64_t value) {
    sync();
    if (lane_ == 0) {
      Executor::signal(peers, offset, value);
    }
  }

  void signal_word(uint64_t& word, uint64_t value) {
    move([&] { Executor::signal_word(word, value); });
  }

  void copy(std::byte* to, const std::byte* from, uint32_t bytes, Flow flow) {
    move([&] {
      Executor::copy(to, from, bytes, flow);
      discard(const_cast<std::byte*>(from), bytes, flow);
    });
  }

  void fan_out(Shape shape) {
    move([&] { Executor::fan_out(shape); });
  }

  void reduce(Shape shape, Reduction reduction, Flow flow, std::byte* mirror) {
    move([&] {
      Executor::reduce(shape, reduction, flow, mirror);
      discard_links(shape, flow);
    });
  }

  void weighted_sum(Shape shape, DType dtype, const float* weights, Flow flow) {
    move([&] {
      Executor::weighted_sum(shape, dtype, weights, flow);
      discard_links(shape, flow);
    });
  }

  void scale_and_dot(Shape shape, const Scaling& scaling) {
    move([&] { Executor::scale_and_dot(shape, scaling); });
  }

  void quantize(std::byte* to, std::byte* scales, const std::byte* from, uint32_t channels,
                Quantizer quantizer) {
    move([&] { Executor::quantize(to, scales, from, channels, quantizer); });
  }

  void fill(Span span, std::byte byte) {
    move([&] { Executor::fill(span, byte); });
  }

  void reduce_scratch(std::byte* to, int count, uint32_t pitch, uint32_t bytes, Reduction reduction) {
    move([&] { Executor::reduce_scratch(to, count, pitch, bytes, reduction); });
  }

 private:
  template <class Mover>
  void move(Mover mover) {
    sync();
    if (lane_ == 0) {
      mover();
    }
    sync();
  }

  // As a GPU does.
  static void discard(std::byte* data, uint32_t bytes, Flow flow) {
    std::fill_n(data, flow.from == Place::kInbox ? bytes : 0, std::byte{0xee});
  }

  void discard_links(Shape shape, Flow flow) {
    for (int link = 0; link < shape.rows * shape.fan; ++link) {
      if (link % shape.fan < batch().count[link / shape.fan] && link != flow.own_link) {
        discard(batch().link[link], shape.bytes, flow);
      }
    }
  }

  TeamState& state_;
  int lane_;
  std::minstd_rand random_;
};

}  // namespace crossdock::test
