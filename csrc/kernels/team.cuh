#pragma once

#include "kernels/executor_base.cuh"
#include "kernels/movers.cuh"

namespace crossdock::gpu {

// A few warps as one executor. A block has as many teams as its shared memory holds stages.
class Team : public KernelExecutor {
 public:
  static constexpr int kMostPerBlock = 7;
  static_assert(kMostPerBlock * Signaller::kBoxesPerTeam <= kWarp);

  // `first_ticket` is lane 0's.
  __device__ Team(const Context& context, uint64_t sequence, TeamMemory& memory, Signaller& signaller,
                  uint32_t first_ticket, int mode)
      : KernelExecutor(context, sequence),
        stage_(memory, (mode & 8) == 0),
        signaller_(signaller),
        mode_(mode),
        next_ticket_(first_ticket) {}

  __device__ static int lane() { return Stage::lane(); }
  __device__ static constexpr int width() { return kTeamThreads; }
  __device__ static void sync() { Stage::sync(); }
  __device__ static bool all(bool vote) { return Stage::all(vote); }
  __device__ Batch& batch() { return stage_.memory().batch; }
  __device__ std::byte* scratch() { return stage_.data(); }

  __device__ __forceinline__ uint32_t claim() {
    uint32_t& ticket = stage_.memory().tickets[claims_ % 2];
    if (lane() == 0) {
      if ((mode_ & 4) != 0) {
        ticket = next_ticket_;
        next_ticket_ = add_relaxed(context.progress->next_ticket, 1);
      } else {
        ticket = claims_ == 0 ? next_ticket_ : add_relaxed(context.progress->next_ticket, 1);
      }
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
    sync();
    // Lane 0 may have a ticket in flight, which a fence would wait for.
    if (lane() == width() - 1) {
      signaller_.post(Stage::team(), signals_++, peers, offset, value);
    }
  }

  __device__ __forceinline__ void copy(std::byte* to, const std::byte* from, uint32_t bytes, Target target) {
    gpu::copy(stage_, to, from, bytes, target, {target, mode_});
  }

  __device__ __forceinline__ void fan_out(Shape shape) { gpu::fan_out(stage_, shape, {Target::kResult, mode_ & ~2}); }

  __device__ __forceinline__ void reduce(Shape shape, Reduction reduction, Target target, std::byte* mirror) {
    Policies policies(target, mode_);
    policies.read = Policies(Target::kResult, mode_).read;
    reduce_rows(stage_, shape, nullptr, mirror, policies, AnyReducer{reduction});
  }

  __device__ __forceinline__ void weighted_sum(Shape shape, DType dtype, const float* weights, Target target) {
    with_row_summer(dtype, [&](auto reducer) {
      reduce_rows(stage_, shape, weights, nullptr, {target, mode_}, RowSummer<decltype(reducer)>{});
    });
  }

  __device__ __forceinline__ void scale_and_dot(Shape shape, const Scaling& scaling) {
    with_row_summer(scaling.dtype, [&](auto reducer) {
      gpu::scale_and_dot<decltype(reducer)>(stage_, shape, scaling, {Target::kResult, mode_ & ~2});
    });
  }

  __device__ void finish() {
    stage_.finish();
    if (lane() == width() - 1) {
      signaller_.finish_team();
    }
  }

 private:
  Stage stage_;
  Signaller& signaller_;
  int mode_;
  uint32_t next_ticket_;
  uint32_t claims_ = 0;
  uint32_t signals_ = 0;
};

}  // namespace crossdock::gpu
