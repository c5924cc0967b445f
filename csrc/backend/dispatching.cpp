#include "backend/dispatching.h"

#include <ATen/ops/empty.h>

#include "backend/ids.h"

namespace crossdock {
namespace {

void check_ids_of(const at::Tensor& ids, const at::Tensor& x) {
  TORCH_CHECK_VALUE(ids.dim() == 2 && ids.size(0) == x.size(0), "topk_ids must have the shape [", x.size(0),
                    ", k], with a row for each row of x, not ", ids.sizes());
  check_ids(ids);
  TORCH_CHECK_VALUE(ids.device() == x.device(), "topk_ids must be on ", x.device(), ", like x, not ",
                    ids.device());
}

void check_options(const DispatchOptions& options, const Experts& experts) {
  TORCH_CHECK_VALUE(experts.seats >= 1 && experts.seats <= kMaxExperts, "num_experts must be from 1 to ",
                    kMaxExperts);
  TORCH_CHECK_VALUE(options.align >= 1 && options.align <= kMaxAlign, "align must be from 1 to ", kMaxAlign,
                    ", not ", options.align);
  TORCH_CHECK_VALUE(!options.apart || options.capacity.value_or(0) > 0,
                    "per_expert=True needs a capacity above zero: the rows of each expert");
  const int64_t most = kMaxRoutedRows / (options.apart ? greater(experts.held, 1) : 1);
  TORCH_CHECK_VALUE(options.capacity.value_or(0) >= 0 && options.capacity.value_or(0) <= most,
                    "capacity must be from 0 to ", most, ", not ", options.capacity.value_or(0));
}

// All that the two jobs of a dispatch are told. It holds no group, so the group's own thread may drop it.
struct Consignment {
  Counting::Arguments route;
  Spreading::Arguments spread;
  Signature mark;
  int rank;
  at::Device device;
  at::Tensor sums;

  void make_prefixes(const Geometry& geometry) {
    const Plan& plan = route.plan;
    Prefixes& prefixes = route.prefixes = Prefixes::shaped_for(plan, static_cast<int>(geometry.executors));
    const int64_t block_sums = int64_t{prefixes.blocks} * plan.keys();
    sums = at::empty(block_sums + (int64_t{geometry.ranks()} * (plan.placement.count(rank) + 1)),
                     at::dtype(at::kInt).device(device));
    prefixes.before_block = data_of<uint32_t>(sums);
    prefixes.before_owner = prefixes.before_block + block_sums;
  }

  void operator()(Engine& engine) {
    spread.prefixes = &route.prefixes;
    if (!route.plan.ledger.has_capacity) {
      return engine.run({mark}, dispatch_job(engine.geometry(), spread));
    }
    make_prefixes(engine.geometry());
    engine.run({mark}, routed_job(engine.geometry(), spread, &route));
    if (device.is_cpu()) {
      engine.check_admission();
    }
  }
};

}  // namespace

Dispatched dispatch(const Experts& experts, Freight freight, const at::Tensor& topk_ids,
                    const MaybeTensor& topk_weights, const DispatchOptions& options) {
  const at::Tensor& x = freight.tokens;
  check_ids_of(topk_ids, x);
  check_options(options, experts);
  const int64_t capacity = options.capacity.value_or(0);
  const auto backend = Backend::with_id(experts.group);
  Routing routing({.group = experts.group,
                   .number = backend->routings(options.capacity.has_value()),
                   .flags = flag(options.capacity.has_value(), kWithCapacity) |
                            flag(options.align > 1, kPadded) | flag(freight.has_scales(), kWithScales) |
                            flag(options.traced, kTraced) | flag(options.by_rank, kByRank),
                   .seats = experts.seats,
                   .top_k = topk_ids.size(1),
                   .tokens = x.size(0),
                   .rows_per_expert = options.apart ? capacity : 0},
                  x.device());
  routing.check_weights("topk_weights", topk_weights, topk_ids.sizes());
  const at::Tensor ids = dense(topk_ids);
  const MaybeTensor weights = dense_if_any(topk_weights);
  const Plan start = routing.plan();
  const int seats = start.placement.count(backend->getRank());
  Dispatched result{.offsets = routing.allocate(seats, at::kInt),
                    .counts = routing.allocate(seats, at::kInt)};

  const uint8_t flags = flag(options.rows_need_grad, kRowsNeedGrad) |
                        flag(options.weights_need_grad, kWeightsNeedGrad) |
                        flag(weights.has_value(), kWeighted);
  Consignment consignment{
      .route = {.plan = start,
                .ids = ids_in(ids),
                .offsets = data_of<int32_t>(result.offsets),
                .counts = data_of<int32_t>(result.counts),
                .seating = {Divisor(options.align), static_cast<int>(capacity), options.apart},
                .replicas = data_of<int32_t>(experts.replicas),
                .id_count = experts.count},
      .spread = {.plan = start},
      .mark = routing.signature(Kind::kDispatch, x, flags, experts.hash + freight.hash()),
      .rank = backend->getRank(),
      .device = x.device()};
  ++backend->routings(options.capacity.has_value());

  auto make_room = [&](int64_t rows, int64_t most_tokens, int64_t visited_tokens) {
    routing.make_room(rows, most_tokens, visited_tokens);
    freight.allocate(rows, routing.header().rows_per_expert);
    const std::array sizes{rows, ids.size(1)};
    if (weights) {
      result.weights = routing.allocate({sizes.data(), options.by_rank ? 2U : 1U}, at::kFloat);
    }
    if (options.by_rank) {
      result.ids = routing.allocate(sizes, ids.scalar_type());
    }
    consignment.spread = {.plan = routing.plan(),
                          .row_bytes = freight.row_bytes(),
                          .tokens = data_of(x),
                          .rows = data_of(freight.rows),
                          .token_weights = data_of<float>(weights),
                          .row_weights = data_of<float>(result.weights),
                          .row_ids = result.ids ? ids_in(*result.ids) : Ids{},
                          .scales = freight.scales()};
  };
  auto find_size = [&](Engine& engine) {
    consignment.make_prefixes(engine.geometry());
    Signature mark = consignment.mark;
    mark.kind = Kind::kRoute;
    engine.run({mark}, route_job(engine.geometry(), consignment.route));
    const RouteSummary summary = engine.last_route();
    const Roster& roster = engine.monitor().roster();
    // Every rank has the same view of a bad id, so all raise, and the group carries on.
    if (summary.is_refused()) {
      throw summary.refusal(roster);
    }
    try {
      TORCH_CHECK(summary.rows <= kMaxRoutedRows, "it would receive ", summary.rows,
                  " rows, and the limit is ", kMaxRoutedRows);
      make_room(summary.rows, summary.most_tokens, summary.most_tokens);
    } catch (const c10::Error& error) {
      // The other ranks are already sending.
      engine.monitor().fail(roster.error(
          text("dispatch failed on ", roster.describe({roster.rank}), ": ", error.msg()), {roster.rank}));
      throw;
    }
    if (!options.async) {
      consignment(engine);
    }
    if (options.traced) {
      result.counts_on_host = engine.last_counts(experts.held);
    }
  };

  if (options.capacity) {
    // Ranks' batches are mostly alike, so few tokens will have to be searched for.
    make_room(capacity * (options.apart ? experts.held : 1), greater<int64_t>(x.size(0), Ledger::kLargeBatch),
              lesser((2 * x.size(0)) + 256, kMaxRoutedRows));
  } else {
    routing.run("crossdock:dispatch", /*async=*/false, {}, find_size);
  }
  if (options.capacity || options.async) {
    const MaybeTensor sums = options.capacity ? std::nullopt : MaybeTensor(consignment.sums);
    result.work = routing.run("crossdock:dispatch", options.async,
                              {x, freight.token_scales(), ids, weights, experts.replicas, sums, freight.rows,
                               freight.row_scales, result.weights, result.ids, result.offsets, result.counts},
                              std::move(consignment));
  }
  if (experts.replicas && !options.async) {
    Routing::keep_for_stream(*experts.replicas);
  }
  if (experts.held < seats) {
    result.offsets = result.offsets.narrow(0, 0, experts.held);
    result.counts = result.counts.narrow(0, 0, experts.held);
  }
  result.rows = freight.rows;
  result.scales = freight.row_scales;
  result.routing = routing.tensors();
  return result;
}

}  // namespace crossdock
