#pragma once

#include "kernels/executor_base.cuh"
#include "kernels/quantizer.cuh"
#include "kernels/reducers.cuh"
#include "kernels/spreaders.cuh"

namespace crossdock::gpu {

// A few warps as one executor. A block has as many teams as its shared memory holds stages.
class Team : public KernelExecutor {
 public:
  static constexpr int kMostPerBlock = 7;
  static constexpr uint32_t kWidestCopy = Stage::kBytes;
  static_assert(kMostPerBlock * Signaller::kBoxesPerTeam <= kWarp);

  // `first_ticket` is lane 0's.
  __device__ Team(const Context& context, uint64_t sequence, TeamMemory& memory, Signaller& signaller,
                  uint32_t first_ticket, bool bulk_copies)
      : KernelExecutor(context, sequence),
        stage_(memory, bulk_copies),
        signaller_(signaller),
        first_ticket_(first_ticket) {}

  __device__ static int lane() { return Stage::lane(); }
  __device__ static constexpr int width() { return kTeamThreads; }
  __device__ static void sync() { Stage::sync(); }
  __device__ static bool all(bool vote) { return Stage::all(vote); }
  __device__ Batch& batch() { return stage_.memory().batch; }
  __device__ std::byte* scratch() { return stage_.data(); }

  __device__ __forceinline__ uint32_t claim() {
    uint32_t& ticket = stage_.memory().tickets[claims_ % 2];
    if (lane() == 0) {
      ticket = claims_ == 0 ? first_ticket_ : add_relaxed(context.progress->next_ticket, 1);
    }
    ++claims_;
    sync();
    return ticket;
  }

  __device__ static uint32_t count_in_order(int key, uint32_t* counters) {
    const uint32_t same = __match_any_sync(kWholeWarp, key);
    const uint32_t earlier = __popc(same & ((1U << (lane() % kWarp)) - 1));
    uint32_t count = 0;
    for (int warp = 0; warp < width() / kWarp; ++warp) {
      if (lane() / kWarp == warp) {
        count = key >= 0 ? counters[key] + earlier : 0;
        __syncwarp();
        if (key >= 0 && earlier == 0) {
          counters[key] = count + __popc(same);
        }
      }
      sync();
    }
    return count;
  }

  __device__ __forceinline__ void signal(Peers peers, uint32_t offset, uint64_t value) {
    post(peers, context.windows + offset, value);
  }

  // For a context with no layout.
  __device__ __forceinline__ void signal_word(uint64_t& word, uint64_t value) {
    post({0, 1}, reinterpret_cast<std::byte*>(&word), value);
  }

  __device__ __forceinline__ void copy(std::byte* to, const std::byte* from, uint32_t bytes, Flow flow) {
    gpu::copy(stage_, to, from, bytes, flow);
  }

  __device__ __forceinline__ void fan_out(Shape shape) { gpu::fan_out(stage_, shape); }

  __device__ __forceinline__ void reduce(Shape shape, Reduction reduction, Flow flow, std::byte* mirror) {
    if (is_row_sum(reduction)) {
      weighted_sum(shape, reduction.dtype, nullptr, flow, mirror);
    } else {
      reduce_rows(stage_, shape, nullptr, mirror, flow, AnyReducer{reduction});
    }
  }

  __device__ __forceinline__ void weighted_sum(Shape shape, DType dtype, const float* weights, Flow flow,
                                               std::byte* mirror = nullptr) {
    with_row_summer(dtype, [&](auto reducer) {
      reduce_rows(stage_, shape, weights, mirror, flow, RowSummer<decltype(reducer)>{});
    });
  }

  __device__ __forceinline__ void scale_and_dot(Shape shape, const Scaling& scaling) {
    with_row_summer(scaling.dtype,
                    [&](auto reducer) { gpu::scale_and_dot<decltype(reducer)>(stage_, shape, scaling); });
  }

  __device__ __forceinline__ void quantize(std::byte* to, std::byte* scales, const std::byte* from,
                                           uint32_t channels, Quantizer quantizer) {
    gpu::quantize(stage_, to, scales, from, channels, quantizer);
  }

  __device__ __forceinline__ static void fill(Span span, std::byte byte) { gpu::fill(span, byte); }

  __device__ void finish() {
    stage_.finish();
    if (lane() == width() - 1) {
      signaller_.finish_team();
    }
  }

 private:
  __device__ __forceinline__ void post(Peers peers, std::byte* flag, uint64_t value) {
    sync();
    // Lane 0 goes on to claim the next ticket meanwhile.
    if (lane() == width() - 1) {
      signaller_.post(Stage::team(), signals_++, peers, flag, value);
    }
  }

  Stage stage_;
  Signaller& signaller_;
  uint32_t first_ticket_;
  uint32_t claims_ = 0;
  uint32_t signals_ = 0;
};

}  // namespace crossdock::gpu
