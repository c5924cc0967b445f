#include "backend/sparse.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "backend/request.h"

namespace crossdock {
namespace {

// Every rank's rows, in rank order.
at::Tensor gather_rows(Engine& engine, const at::Tensor& mine, const std::vector<int64_t>& counts) {
  const Roster& roster = engine.monitor().roster();
  std::vector<int64_t> sizes = mine.sizes().vec();
  sizes[0] = c10::sum_integers(counts);
  at::Tensor all = at::empty(sizes, mine.options());
  Request({.kind = Kind::kAllGather, .elements = static_cast<uint64_t>(all.numel())}, Side::whole(mine),
          Side::split("output", all, roster.size(), counts), roster.rank)
      .perform(engine);
  return all;
}

// Every rank sees every shape, so all raise, and the group carries on.
void check_shapes(const Roster& roster, const at::Tensor& shapes) {
  auto describe = [&](int rank) {
    const at::IntArrayRef row(shapes[rank].const_data_ptr<int64_t>(), shapes.size(1));
    return text(roster.describe({rank}), " has ", row.slice(1), " with ", row[0], " sparse dimensions");
  };
  for (int rank = 1; rank < roster.size(); ++rank) {
    if (!shapes[rank].equal(shapes[0])) {
      throw roster.error(
          text("ranks disagree on a sparse all_reduce: ", describe(0), ", but ", describe(rank)), {0, rank});
    }
  }
}

}  // namespace

void sum_sparse(Engine& engine, const at::Tensor& tensor) {
  const c10::InferenceMode inference(tensor.is_inference());
  const at::NoGradGuard no_grad;
  const Roster& roster = engine.monitor().roster();
  const at::Tensor mine = tensor.coalesce();

  std::vector<int64_t> header{mine._nnz(), mine.sparse_dim()};
  header.insert(header.end(), mine.sizes().begin(), mine.sizes().end());
  const at::Tensor headers = gather_rows(engine, at::tensor(header).unsqueeze(0).to(tensor.device()),
                                         std::vector<int64_t>(roster.size(), 1))
                                 .cpu();
  engine.monitor().check();
  check_shapes(roster, headers.slice(1, 1));
  std::vector<int64_t> counts(roster.size());
  for (int rank = 0; rank < roster.size(); ++rank) {
    counts[rank] = headers[rank][0].item<int64_t>();
  }

  const at::Tensor indices = gather_rows(engine, mine._indices().t(), counts).t();
  const at::Tensor values = gather_rows(engine, mine._values(), counts);
  // Indices that a failed kernel left must not be used.
  if (tensor.is_cuda()) {
    const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
    cuda.synchronizeStream(cuda.getStream(tensor.device()));
    engine.monitor().check();
  }
  tensor.copy_(at::_sparse_coo_tensor_unsafe(indices, values, mine.sizes(), mine.options()).coalesce());
}

}  // namespace crossdock
