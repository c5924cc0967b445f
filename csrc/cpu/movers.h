// The CPU's data movers. Each is built for several instruction sets, and the loader picks one.
#pragma once

#include <span>

#include "algorithms/reduction.h"
#include "algorithms/scales.h"

namespace crossdock::cpu {

// A copy that goes round the cache, for results too large to stay in it. Call finish_streaming
// before another thread may read them.
void stream(std::byte* to, const std::byte* from, size_t bytes);
void finish_streaming();

// `to` may be one of the inputs. With no inputs it is zeroed. `weights` is per input, or null.
void reduce(std::byte* to, std::span<std::byte* const> inputs, const float* weights, size_t bytes,
            Reduction reduction);

// To e4m3, with a scale for each block of channels.
void quantize(std::byte* to, std::byte* scales, const std::byte* from, size_t channels, Quantizer quantizer);

float dot(const std::byte* a, const std::byte* b, size_t bytes, DType dtype);

}  // namespace crossdock::cpu
