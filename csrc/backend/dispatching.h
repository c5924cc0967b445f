#pragma once

#include "backend/routing.h"

namespace crossdock {

// Who holds which experts.
struct Experts {
  int64_t group;
  int count;
  int held;  // by this rank
  // A user's placement, as in Counting::Arguments. Every rank then has as many seats as the fullest.
  MaybeTensor replicas;
  int seats;
  uint64_t hash;
};

struct DispatchOptions {
  std::optional<int64_t> capacity;
  int64_t align = 1;
  bool apart = false;  // each expert has `capacity` rows
  // Which gradients autograd will ask for. Ranks must agree on them.
  bool rows_need_grad = false;
  bool weights_need_grad = false;
  bool async = false;
  bool traced = false;   // the routing can tell each row's origin
  bool by_rank = false;  // as in Ledger; it takes no user's placement, `align` or `apart`
};

struct Dispatched {
  at::Tensor rows;
  MaybeTensor scales;
  MaybeTensor weights;
  at::Tensor offsets;
  at::Tensor counts;
  Routing::Tensors routing;
  WorkPtr work;
  MaybeTensor ids;                      // by rank
  std::vector<int32_t> counts_on_host;  // if it is traced, and has no capacity
};

// Makes a routing, and moves the first rows by it.
Dispatched dispatch(const Experts& experts, Freight freight, const at::Tensor& topk_ids,
                    const MaybeTensor& topk_weights, const DispatchOptions& options);

}  // namespace crossdock
