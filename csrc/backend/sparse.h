#pragma once

#include <ATen/core/Tensor.h>

#include "algorithms/engine.h"

namespace crossdock {

// Replaces a sparse COO tensor with the coalesced sum of all ranks'.
void sum_sparse(Engine& engine, const at::Tensor& tensor);

}  // namespace crossdock
