#include "backend/routing.h"

#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "backend/tensors.h"

namespace crossdock {
namespace {

using MaybeTensor = Routing::MaybeTensor;

MaybeTensor dense_if_any(const MaybeTensor& tensor) {
  return tensor ? MaybeTensor(dense(*tensor)) : std::nullopt;
}

template <class T = std::byte>
T* data_of(const MaybeTensor& tensor) {
  return tensor ? static_cast<T*>(tensor->data_ptr()) : nullptr;
}

uint64_t row_bytes(const at::Tensor& rows) { return rows.size(1) * rows.itemsize(); }

uint8_t flag(bool set, uint8_t bit) { return set ? bit : 0; }

void check_ids(const at::Tensor& ids, const at::Tensor& x) {
  TORCH_CHECK_VALUE(x.dim() == 2, "x must have the shape [tokens, hidden], not ", x.sizes());
  TORCH_CHECK_VALUE(ids.dim() == 2 && ids.size(0) == x.size(0), "topk_ids must have the shape [", x.size(0),
                    ", k], with a row for each row of x, not ", ids.sizes());
  TORCH_CHECK_TYPE(ids.scalar_type() == at::kInt || ids.scalar_type() == at::kLong,
                   "topk_ids must be int32 or int64, not ", name(dtype_of(ids)));
  TORCH_CHECK_VALUE(ids.device() == x.device(), "topk_ids must be on ", x.device(), ", like x, not ",
                    ids.device());
  TORCH_CHECK_VALUE(ids.size(1) >= 1 && ids.size(1) <= kMaxTopK, "topk_ids must have 1 to ", kMaxTopK,
                    " columns, not ", ids.size(1));
  TORCH_CHECK_VALUE(ids.numel() <= kMaxRoutedRows, "topk_ids has ", ids.numel(),
                    " elements, and the limit is ", kMaxRoutedRows);
}

}  // namespace

Routing::Routing(c10::intrusive_ptr<Backend> backend, at::Device device, const Plan& plan)
    : backend_(std::move(backend)), device_(device), plan_(plan) {}

void Routing::check_rows(const char* argument, const at::Tensor& tensor, int64_t rows) const {
  TORCH_CHECK_VALUE(tensor.layout() == at::kStrided && tensor.dim() == 2 && tensor.size(0) == rows, argument,
                    " must be a dense matrix of ", rows, " rows, not ", tensor.sizes());
  TORCH_CHECK_TYPE(is_row_dtype(dtype_of(tensor)), argument, " must be bfloat16, float16 or float32, not ",
                   name(dtype_of(tensor)));
  TORCH_CHECK_VALUE(tensor.device() == device_, argument, " must be on ", device_, ", like x, not ",
                    tensor.device());
}

void Routing::check_weights(const char* argument, const MaybeTensor& weights, at::IntArrayRef sizes) const {
  if (weights) {
    TORCH_CHECK_VALUE(weights->sizes() == sizes, argument, " must have the shape ", sizes, ", not ",
                      weights->sizes());
    TORCH_CHECK_TYPE(weights->scalar_type() == at::kFloat, argument, " must be floating point, not ",
                     name(dtype_of(*weights)));
    TORCH_CHECK_VALUE(weights->device() == device_, argument, " must be on ", device_, ", like x, not ",
                      weights->device());
  }
}

at::Tensor Routing::allocate(at::IntArrayRef sizes, at::ScalarType dtype) const {
  return at::empty(sizes, at::TensorOptions(device_).dtype(dtype));
}

void Routing::run(const char* title, const Body& body) const {
  backend_->submit({title, c10d::OpType::UNKNOWN, device_, false, c10d::kUnsetTimeout, {}, {}}, body);
  // The plan may be replayed on another stream than it was made on, and users cannot reach its tensors.
  if (device_.is_cuda()) {
    const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
    for (const at::Tensor* tensor : {&choices_, &visits_and_entries_}) {
      cuda.recordDataPtrOnStream(tensor->storage().data_ptr(), cuda.getStream(device_));
    }
  }
}

Operation Routing::operation(Kind kind, const at::Tensor& rows, uint8_t flags) const {
  return {.signature = {.kind = kind,
                        .dtype = dtype_of(rows),
                        .flags = flags,
                        .elements = static_cast<uint64_t>(rows.size(1)),
                        .experts = static_cast<uint16_t>(plan_.placement.experts),
                        .top_k = static_cast<uint8_t>(plan_.top_k),
                        .routing = number_},
          .sent = {},
          .received = {}};
}

// Every rank has the same view of a bad id, so all raise, and the group carries on.
void Routing::accept(const RouteSummary& summary, const Roster& roster) {
  if (summary.bad_rank >= 0) {
    const auto rank = static_cast<int>(summary.bad_rank);
    throw roster.error(
        text("topk_ids[", summary.bad_position / plan_.top_k, ", ", summary.bad_position % plan_.top_k,
             "] is ", summary.bad_id, " on ", roster.describe({rank}), ", but an id is -1 or from 0 to ",
             plan_.placement.experts - 1),
        {rank});
  }
  plan_.most_tokens = static_cast<int>(summary.most_tokens);
  plan_.rows = static_cast<int>(summary.rows);
}

Routing::Dispatched Routing::dispatch(const c10::intrusive_ptr<Backend>& backend, int experts,
                                      const at::Tensor& x, const at::Tensor& topk_ids,
                                      const MaybeTensor& topk_weights, Needs needs) {
  TORCH_CHECK_VALUE(experts >= 1 && experts <= kMaxExperts, "num_experts must be from 1 to ", kMaxExperts);
  check_ids(topk_ids, x);
  const Plan start{.placement = {experts, backend->getSize()},
                   .top_k = static_cast<int>(topk_ids.size(1)),
                   .tokens = static_cast<int>(x.size(0))};
  Dispatched result;
  result.routing = std::make_shared<Routing>(backend, x.device(), start);
  Routing& self = *result.routing;
  self.check_rows("x", x, x.size(0));
  self.check_weights("topk_weights", topk_weights, topk_ids.sizes());
  const at::Tensor tokens = dense(x);
  const at::Tensor ids = dense(topk_ids);
  const MaybeTensor weights = dense_if_any(topk_weights);
  const uint8_t flags = flag(needs.rows, kRowsNeedGrad) | flag(needs.weights, kWeightsNeedGrad) |
                        flag(weights.has_value(), kWeighted);

  self.run("crossdock:dispatch", [&](Engine& engine) {
    Plan& plan = self.plan_;
    const Geometry& geometry = engine.geometry();
    const int local = plan.placement.count(backend->getRank());
    Prefixes prefixes = Prefixes::shaped_for(plan, static_cast<int>(geometry.executors));
    const int64_t block_sums = int64_t{prefixes.blocks} * plan.keys();
    const at::Tensor sums = self.allocate(block_sums + (int64_t{geometry.ranks()} * (local + 1)), at::kInt);
    prefixes.before_block = data_of<uint32_t>(sums);
    prefixes.before_owner = prefixes.before_block + block_sums;
    self.choices_ = self.allocate(ids.numel() * int64_t{sizeof(Choice)}, at::kByte);
    plan.choices = data_of<Choice>(self.choices_);
    result.offsets = self.allocate(local, at::kInt);
    result.counts = self.allocate(local, at::kInt);
    self.number_ = backend->next_routing();
    engine.run(self.operation(Kind::kRoute, x, flags),
               route_job(geometry, {plan, prefixes, ids.data_ptr(), ids.scalar_type() == at::kLong,
                                    data_of<int32_t>(result.offsets), data_of<int32_t>(result.counts)}));

    const Roster& roster = engine.monitor().roster();
    self.accept(engine.last_route(), roster);
    try {
      TORCH_CHECK(engine.last_route().rows <= kMaxRoutedRows, "it would receive ", engine.last_route().rows,
                  " rows, and the limit is ", kMaxRoutedRows);
      const int64_t visits = int64_t{plan.most_tokens} * geometry.ranks();
      const int64_t slot_words = geometry.atlas != nullptr ? ceil_div(plan.rows, 4) : 0;
      self.visits_and_entries_ = self.allocate((2 * visits) + plan.rows + slot_words, at::kInt);
      plan.visits = data_of<Visit>(self.visits_and_entries_);
      plan.entries = data_of<int32_t>(self.visits_and_entries_) + (2 * visits);
      plan.slots = reinterpret_cast<uint8_t*>(plan.entries + plan.rows);
      result.rows = self.allocate({plan.rows, x.size(1)}, x.scalar_type());
      result.weights = weights ? MaybeTensor(self.allocate(plan.rows, at::kFloat)) : std::nullopt;
    } catch (const c10::Error& error) {
      // The other ranks are already sending.
      engine.monitor().fail(roster.error(
          text("dispatch failed on ", roster.describe({roster.rank}), ": ", error.msg()), {roster.rank}));
      throw;
    }
    engine.run(self.operation(Kind::kDispatch, x, flags),
               dispatch_job(geometry, {.plan = plan,
                                       .row_bytes = row_bytes(x),
                                       .tokens = data_of(tokens),
                                       .rows = data_of(result.rows),
                                       .prefixes = &prefixes,
                                       .token_weights = data_of<float>(weights),
                                       .row_weights = data_of<float>(result.weights)}));
  });
  return result;
}

at::Tensor Routing::combine(const at::Tensor& y, const MaybeTensor& weights, bool needs_grad) const {
  check_rows("y", y, plan_.rows);
  check_weights("weights", weights, plan_.rows);
  const at::Tensor rows = dense(y);
  const MaybeTensor row_weights = dense_if_any(weights);
  at::Tensor out = allocate({plan_.tokens, y.size(1)}, y.scalar_type());
  run("crossdock:combine", [&](Engine& engine) {
    const uint8_t flags = flag(needs_grad, kRowsNeedGrad) | flag(weights.has_value(), kWeighted);
    engine.run(operation(Kind::kCombine, y, flags),
               combine_job(engine.geometry(), {.plan = plan_,
                                               .dtype = dtype_of(y),
                                               .row_bytes = row_bytes(y),
                                               .rows = data_of(rows),
                                               .tokens = data_of(out),
                                               .weights = data_of<float>(row_weights)}));
  });
  return out;
}

std::pair<MaybeTensor, MaybeTensor> Routing::dispatch_backward(const MaybeTensor& rows,
                                                               const MaybeTensor& weights) const {
  // Where only the weights need a gradient, rows of no width carry it.
  const at::Tensor from = rows ? dense(*rows) : allocate({plan_.rows, 0}, at::kFloat);
  check_rows("the gradient of routed.x", from, plan_.rows);
  check_weights("the gradient of routed.weights", weights, plan_.rows);
  const MaybeTensor values = dense_if_any(weights);
  const at::Tensor tokens = allocate({plan_.tokens, from.size(1)}, from.scalar_type());
  const MaybeTensor slots =
      weights ? MaybeTensor(allocate({plan_.tokens, plan_.top_k}, at::kFloat)) : std::nullopt;
  run("crossdock:dispatch_backward", [&](Engine& engine) {
    engine.run(operation(Kind::kDispatchBackward, from, flag(weights.has_value(), kWeightsNeedGrad)),
               combine_job(engine.geometry(), {.plan = plan_,
                                               .dtype = dtype_of(from),
                                               .row_bytes = row_bytes(from),
                                               .rows = data_of(from),
                                               .tokens = data_of(tokens),
                                               .returns_values = weights.has_value(),
                                               .row_values = data_of<float>(values),
                                               .slot_values = data_of<float>(slots)}));
  });
  return {rows ? MaybeTensor(tokens) : std::nullopt, slots};
}

std::pair<at::Tensor, MaybeTensor> Routing::combine_backward(const at::Tensor& gradient,
                                                             const MaybeTensor& weights,
                                                             const MaybeTensor& y) const {
  check_rows("the gradient of combine's result", gradient, plan_.tokens);
  check_weights("weights", weights, plan_.rows);
  const at::Tensor tokens = dense(gradient);
  const MaybeTensor row_weights = dense_if_any(weights);
  const MaybeTensor partners = dense_if_any(y);
  const at::Tensor rows = allocate({plan_.rows, gradient.size(1)}, gradient.scalar_type());
  TORCH_CHECK_VALUE(!y || (weights && y->sizes() == rows.sizes() && y->options().type_equal(rows.options())),
                    "y does not match the gradient of combine's result");
  MaybeTensor dots;
  run("crossdock:combine_backward", [&](Engine& engine) {
    const uint64_t bytes = row_bytes(gradient);
    if (y) {
      dots = allocate({Spreading::dot_pieces(engine.geometry(), plan_, bytes), plan_.rows}, at::kFloat);
    }
    const Spreading::Arguments arguments{.plan = plan_,
                                         .row_bytes = bytes,
                                         .tokens = data_of(tokens),
                                         .rows = data_of(rows),
                                         .scaling = {dtype_of(gradient), data_of<float>(row_weights),
                                                     data_of(partners), bytes, data_of<float>(dots)}};
    engine.run(operation(Kind::kCombineBackward, gradient, 0),
               dispatch_job(engine.geometry(), arguments, weights.has_value()));
  });
  if (dots) {
    dots = dots->size(0) == 1 ? dots->squeeze(0) : dots->sum(0);
  }
  return {rows, dots};
}

}  // namespace crossdock
