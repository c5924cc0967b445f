#include "backend/ids.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "algorithms/ids.h"
#include "backend/routing.h"

#ifdef CROSSDOCK_WITH_CUDA
#include <c10/cuda/CUDAGuard.h>

#include "kernels/launch.h"
#endif

namespace crossdock {
namespace {

Ids ids_in(const at::Tensor& ids) {
  return {ids.data_ptr(), ids.scalar_type() == at::kLong, static_cast<int>(ids.size(1))};
}

void for_each_row(const at::Tensor& ids, const IdWork& work) {
#ifdef CROSSDOCK_WITH_CUDA
  if (ids.is_cuda()) {
    const c10::cuda::CUDAGuard guard(ids.device());
    return gpu::launch_id_work(work, ids.size(0), c10::cuda::getCurrentCUDAStream());
  }
#endif
  TORCH_CHECK_VALUE(ids.is_cpu(), "this build of Crossdock takes no tensors on ", ids.device());
  std::visit(
      [rows = ids.size(0)](const auto each) {
        for (int64_t row = 0; row < rows; ++row) {
          each(row);
        }
      },
      work);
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
  const auto counts = at::zeros(ranks + experts, options.dtype(at::kInt)).split_with_sizes({ranks, experts});
  const at::Tensor in_rank = at::empty({ids.size(0), ranks}, options.dtype(at::kBool));
  for_each_row(packed, Census{{experts, ranks},
                              ids_in(packed),
                              data_of<int32_t>(counts[0]),
                              data_of<int32_t>(counts[1]),
                              data_of<bool>(in_rank)});
  return {counts[0], counts[1], in_rank};
}

std::tuple<at::Tensor, MaybeTensor> localise_ids(const at::Tensor& words, const at::Tensor& rows_in_use,
                                                 LocalExperts experts, int top_k, bool wide) {
  const at::TensorOptions options(words.device());
  const at::Tensor ids = at::empty({words.size(0), top_k}, options.dtype(wide ? at::kLong : at::kInt));
  MaybeTensor weights;
  if (words.size(1) > top_k) {
    weights = at::empty(ids.sizes(), options.dtype(at::kFloat));
  }
  for_each_row(
      ids, Localising{experts.first, experts.count, data_of<int32_t>(rows_in_use), data_of<int32_t>(words),
                      words.stride(0), words.stride(1), ids_in(ids), data_of<float>(weights)});
  return {ids, weights};
}

}  // namespace crossdock
