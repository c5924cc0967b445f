// Top-k ids, as tensors.
#pragma once

#include "algorithms/plan.h"
#include "backend/freight.h"

namespace crossdock {

// Throws unless they are int32 or int64, with a number of columns that dispatch takes.
void check_ids(const at::Tensor& ids);

// Of a dense tensor.
inline Ids ids_in(const at::Tensor& ids) { return {ids.data_ptr(), ids.scalar_type() == at::kLong}; }

// The tokens for each rank and for each expert, and whether each token goes to each rank. On CUDA it runs on
// the current stream.
std::array<at::Tensor, 3> count_ids(const at::Tensor& ids, int experts, int ranks);

}  // namespace crossdock
