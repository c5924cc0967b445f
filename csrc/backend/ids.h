// algorithms/ids.h, on tensors. On CUDA each call runs on the current stream.
#pragma once

#include "backend/freight.h"

namespace crossdock {

// Throws unless they are int32 or int64, with a number of columns that dispatch takes.
void check_ids(const at::Tensor& ids);

// The tokens for each rank and for each expert, and whether each token goes to each rank.
std::array<at::Tensor, 3> count_ids(const at::Tensor& ids, int experts, int ranks);

struct LocalExperts {
  int first;
  int count;
};

// `words` is int32, with each row's `top_k` ids and perhaps as many weights. Returns those.
std::tuple<at::Tensor, MaybeTensor> localise_ids(const at::Tensor& words, const at::Tensor& rows_in_use,
                                                 LocalExperts experts, int top_k, bool wide);

}  // namespace crossdock
