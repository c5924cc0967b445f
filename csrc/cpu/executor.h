#pragma once

#include <algorithm>
#include <cstring>

#include "algorithms/direct.h"
#include "core/deadline.h"
#include "cpu/movers.h"
#include "transport/doorbell.h"

namespace crossdock::cpu {

// Results larger than this would only push the windows out of the cache.
inline constexpr uint64_t kStreamingBytes = 8 * kMiB;

// A thread's own memory, kept between operations.
struct Workspace {
  Batch batch;
  alignas(64) std::array<std::byte, greater(kScratchBytes, Direct::kTaskBytes)> scratch;
};

// One thread, as a team of one lane. algorithms/executor.h describes the methods.
class Executor : public ExecutorBase {
 public:
  static constexpr uint32_t kWidestCopy = kLongestCargo;

  struct Habits {
    bool crowded = false;    // there are more ranks than cores
    bool streaming = false;  // the results are too large for the cache
  };

  Executor(const Context& context, uint64_t sequence, Workspace& workspace, Habits habits)
      : ExecutorBase(context, sequence, now()), workspace_(workspace), habits_(habits) {}

  static constexpr int lane() { return 0; }
  static constexpr int width() { return 1; }
  static void sync() {}
  static bool all(bool vote) { return vote; }
  static uint64_t now() { return host_nanoseconds(); }
  [[nodiscard]] Backoff backoff() const { return Backoff(habits_.crowded); }
  [[nodiscard]] uint32_t claim() const { return add_relaxed(context.progress->next_ticket, 1); }
  void wake_proxy() const { context.far.doorbell->ring(); }
  Batch& batch() { return workspace_.batch; }
  std::byte* scratch() { return workspace_.scratch.data(); }

  static uint32_t count_in_order(int key, uint32_t* counters) { return key < 0 ? 0 : counters[key]++; }

  void signal(Peers peers, uint32_t offset, uint64_t value) const {
    for (int i = 0; i < peers.count; ++i) {
      store_flag(*window<uint64_t>(peers.at(i, ranks()), offset), value);
    }
  }

  static void signal_word(uint64_t& word, uint64_t value) { store_flag(word, value); }

  void copy(std::byte* to, const std::byte* from, uint32_t bytes, Flow flow) const {
    if (bytes == 0) {
      return;
    }
    if (habits_.streaming && flow.to == Place::kTensor) {
      stream(to, from, bytes);
    } else {
      std::memcpy(to, from, bytes);
    }
  }

  void fan_out(Shape shape) {
    for (int row = 0; row < shape.rows; ++row) {
      for (std::byte* link : links(shape, row)) {
        copy(link, batch().row[row], shape.bytes, {Place::kRing, Place::kTensor});
      }
    }
  }

  void reduce(Shape shape, Reduction reduction, Flow /*flow*/, std::byte* mirror) {
    reduce_rows(shape, reduction, nullptr);
    if (mirror != nullptr && shape.bytes > 0) {
      std::memcpy(mirror, batch().row[0], shape.bytes);
    }
  }

  void weighted_sum(Shape shape, DType dtype, const float* weights, Flow /*flow*/) {
    reduce_rows(shape, {dtype, ReduceOp::kSum}, weights);
  }

  void scale_and_dot(Shape shape, const Scaling& scaling) {
    for (int row = 0; row < shape.rows; ++row) {
      std::byte* const& source = batch().row[row];
      for (int link = row * shape.fan; link < (row * shape.fan) + batch().count[row]; ++link) {
        const int32_t index = batch().index[link];
        cpu::reduce(batch().link[link], {&source, 1}, &scaling.weights[index], shape.bytes,
                    {scaling.dtype, ReduceOp::kSum});
        if (scaling.dots != nullptr) {
          scaling.dots[index] =
              dot(source, scaling.partners + (index * scaling.pitch), shape.bytes, scaling.dtype);
        }
      }
    }
  }

  static void quantize(std::byte* to, std::byte* scales, const std::byte* from, uint32_t channels,
                       Quantizer quantizer) {
    cpu::quantize(to, scales, from, channels, quantizer);
  }

  static void fill(Span span, std::byte byte) { std::fill_n(span.data, span.bytes, byte); }

  void reduce_scratch(std::byte* to, int count, uint32_t pitch, uint32_t bytes, Reduction reduction) {
    for (int i = 0; i < count; ++i) {
      batch().link[i] = scratch() + (size_t{pitch} * i);
    }
    cpu::reduce(to, {batch().link.data(), static_cast<size_t>(count)}, nullptr, bytes, reduction);
  }

 private:
  std::span<std::byte* const> links(Shape shape, int row) {
    return std::span(batch().link).subspan(row * shape.fan, batch().count[row]);
  }

  void reduce_rows(Shape shape, Reduction reduction, const float* weights) {
    std::array<float, kMaxTopK> gathered;
    for (int row = 0; row < shape.rows && shape.bytes > 0; ++row) {
      for (int i = 0; weights != nullptr && i < batch().count[row]; ++i) {
        gathered[i] = weights[batch().index[(row * shape.fan) + i]];
      }
      if (batch().row[row] != nullptr) {
        cpu::reduce(batch().row[row], links(shape, row), weights != nullptr ? gathered.data() : nullptr,
                    shape.bytes, reduction);
      }
    }
  }

  Workspace& workspace_;
  Habits habits_;
};

}  // namespace crossdock::cpu
