#include "backend/ids.h"

#include <ATen/ops/empty.h>

#include "algorithms/census.h"
#include "backend/routing.h"

#ifdef CROSSDOCK_WITH_CUDA
#include <c10/cuda/CUDAGuard.h>

#include "kernels/launch.h"
#endif

namespace crossdock {
namespace {

void take(const Census& census, const at::Tensor& ids) {
#ifdef CROSSDOCK_WITH_CUDA
  if (ids.is_cuda()) {
    const c10::cuda::CUDAGuard guard(ids.device());
    return gpu::launch_census(census, ids.size(0), c10::cuda::getCurrentCUDAStream());
  }
#endif
  TORCH_CHECK_VALUE(ids.is_cpu(), "this build of Crossdock takes no tensors on ", ids.device());
  census.clear(0, 1);
  for (int64_t token = 0, tokens = ids.size(0); token < tokens; ++token) {
    census(token);
  }
}

}  // namespace

void check_ids(const at::Tensor& ids) {
  TORCH_CHECK_VALUE(ids.dim() == 2, "topk_ids must have the shape [tokens, k], not ", ids.sizes());
  TORCH_CHECK_TYPE(ids.scalar_type() == at::kInt || ids.scalar_type() == at::kLong,
                   "topk_ids must be int32 or int64, not ", name(dtype_of(ids)));
  TORCH_CHECK_VALUE(ids.size(1) >= 1 && ids.size(1) <= kMaxTopK, "topk_ids must have 1 to ", kMaxTopK,
                    " columns, not ", ids.size(1));
  TORCH_CHECK_VALUE(ids.numel() <= kMaxRoutedRows, "topk_ids has ", ids.numel(),
                    " elements, and the limit is ", kMaxRoutedRows);
}

std::array<at::Tensor, 3> count_ids(const at::Tensor& ids, int experts, int ranks) {
  check_ids(ids);
  const at::Tensor packed = dense(ids);
  const at::TensorOptions options(ids.device());
  const at::Tensor per_rank = at::empty(ranks, options.dtype(at::kInt));
  const at::Tensor per_expert = at::empty(experts, options.dtype(at::kInt));
  const at::Tensor in_rank = at::empty({ids.size(0), ranks}, options.dtype(at::kBool));
  take({{experts, ranks},
        ids_in(packed),
        static_cast<int>(ids.size(1)),
        data_of<int32_t>(per_rank),
        data_of<int32_t>(per_expert),
        data_of<bool>(in_rank)},
       packed);
  return {per_rank, per_expert, in_rank};
}

}  // namespace crossdock
