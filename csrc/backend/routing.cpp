#include "backend/routing.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/sum.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace crossdock {
namespace {

constexpr int64_t kHeaderWords = sizeof(Routing::Header) / sizeof(int64_t);

uint64_t row_bytes(const at::Tensor& rows) { return rows.size(1) * rows.itemsize(); }

Routing::Header header_in(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.is_cpu() && tensor.scalar_type() == at::kLong && tensor.numel() == kHeaderWords,
                    "this is not the header of a routing");
  return *static_cast<const Routing::Header*>(dense(tensor).data_ptr());
}

}  // namespace

Routing::Routing(Tensors tensors)
    : header_(header_in(tensors.header)),
      backend_(Backend::with_id(header_.group)),
      tensors_(std::move(tensors)) {}

Routing::Routing(const Header& header, at::Device device)
    : header_(header), backend_(Backend::with_id(header.group)) {
  tensors_.sent =
      at::empty(ledger_words() + (4 * header.tokens * header.top_k), at::dtype(at::kInt).device(device));
}

bool Routing::is_open() const { return header_.flags != 0; }

// _operators.py has the sizes of the tensors too.
int64_t Routing::ledger_words() const {
  static_assert(sizeof(RouteSummary) <= 16 * sizeof(int32_t) && sizeof(Choice) == 4 * sizeof(int32_t));
  return 4 * (4 + backend_->getSize() + ceil_div<int64_t>(header_.seats, backend_->getSize()));
}

void Routing::make_room(int64_t rows, int64_t most_tokens, int64_t visited_tokens) {
  header_.rows = rows;
  header_.most_tokens = most_tokens;
  header_.visited_tokens = visited_tokens;
  const int64_t visits = visited_tokens * backend_->getSize();
  tensors_.received =
      allocate((2 * visits) + ((is_open() ? 2 : 1) * rows) + ceil_div<int64_t>(rows, 4), at::kInt);
  tensors_.header = at::empty(kHeaderWords, at::dtype(at::kLong).device(at::kCPU));
  *static_cast<Header*>(tensors_.header.data_ptr()) = header_;
}

Plan Routing::plan() const {
  const int ranks = backend_->getSize();
  Plan plan{.placement = {static_cast<int>(header_.seats), ranks},
            .top_k = static_cast<int>(header_.top_k),
            .tokens = static_cast<int>(header_.tokens),
            .most_tokens = static_cast<int>(header_.most_tokens),
            .rows = static_cast<int>(header_.rows)};
  auto* sent = data_of<int32_t>(tensors_.sent);
  plan.choices = reinterpret_cast<Choice*>(sent + ledger_words());
  if (is_open()) {
    plan.ledger = {.summary = reinterpret_cast<RouteSummary*>(sent),
                   .first_entries = reinterpret_cast<uint32_t*>(sent + 16),
                   .gaps = reinterpret_cast<Gap*>(sent + 16 + ranks + 1),
                   .visited_tokens = static_cast<int>(header_.visited_tokens),
                   .has_gaps = (header_.flags & kPadded) != 0,
                   .has_capacity = (header_.flags & kWithCapacity) != 0,
                   .by_rank = (header_.flags & kByRank) != 0};
  }
  if (tensors_.received.defined()) {
    plan.visits = data_of<Visit>(tensors_.received);
    plan.entries = data_of<int32_t>(tensors_.received) + (2 * header_.visited_tokens * ranks);
    plan.ledger.entry_tokens = plan.entries + plan.rows;
    plan.slots = reinterpret_cast<uint8_t*>(plan.entries + ((is_open() ? 2 : 1) * header_.rows));
  }
  return plan;
}

void Routing::check_rows(const char* argument, const at::Tensor& tensor, int64_t rows) const {
  TORCH_CHECK_VALUE(tensor.layout() == at::kStrided && tensor.dim() == 2 && tensor.size(0) == rows, argument,
                    " must be a dense matrix of ", rows, " rows, not ", tensor.sizes());
  TORCH_CHECK_VALUE(tensor.device() == tensors_.sent.device(), argument, " must be on ",
                    tensors_.sent.device(), ", like x, not ", tensor.device());
}

void Routing::check_weights(const char* argument, const MaybeTensor& weights, at::IntArrayRef sizes) const {
  if (weights) {
    TORCH_CHECK_VALUE(weights->sizes() == sizes, argument, " must have the shape ", sizes, ", not ",
                      weights->sizes());
    TORCH_CHECK_TYPE(weights->scalar_type() == at::kFloat, argument, " must be floating point, not ",
                     name(dtype_of(*weights)));
    TORCH_CHECK_VALUE(weights->device() == tensors_.sent.device(), argument, " must be on ",
                      tensors_.sent.device(), ", like x, not ", weights->device());
  }
}

at::Tensor Routing::allocate(at::IntArrayRef sizes, at::ScalarType dtype) const {
  return fresh(sizes, at::TensorOptions(tensors_.sent.device()).dtype(dtype));
}

WorkPtr Routing::run(const char* title, bool async, std::initializer_list<MaybeTensor> used,
                     Body body) const {
  const at::Device device = tensors_.sent.device();
  Call call{title, c10d::OpType::UNKNOWN, device, async, c10d::kUnsetTimeout, {}, {}};
  // A call keeps its inputs until it has ended.
  if (async) {
    call.inputs = {tensors_.sent, tensors_.received};
    for (const MaybeTensor& tensor : used) {
      if (tensor) {
        call.inputs.push_back(*tensor);
      }
    }
  }
  WorkPtr work = backend_->submit(std::move(call), std::move(body));
  if (!async) {
    keep_for_stream(tensors_.sent);
    keep_for_stream(tensors_.received);
  }
  return work;
}

void Routing::keep_for_stream(const at::Tensor& tensor) {
  if (tensor.is_cuda()) {
    const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
    cuda.recordDataPtrOnStream(tensor.storage().data_ptr(), cuda.getStream(tensor.device()));
  }
}

Signature Routing::signature(Kind kind, const at::Tensor& rows, uint8_t flags, uint64_t hash) const {
  // Ranks may replay different graphs, or none, and then differ in their counts but not in a routing's age.
  const bool by_age = (header_.flags & kWithCapacity) != 0;
  const auto number = static_cast<uint32_t>(header_.number);
  return {.kind = kind,
          .dtype = dtype_of(rows),
          .flags = static_cast<uint8_t>(flags | header_.flags),
          .root = static_cast<uint16_t>(hash == 0 ? 0 : 1 + (hash % UINT16_MAX)),
          .elements = static_cast<uint64_t>(rows.size(1)),
          .experts = static_cast<uint16_t>(header_.seats),
          .top_k = static_cast<uint8_t>(header_.top_k),
          .routing = by_age ? backend_->routings(/*with_capacity=*/true) - number : number};
}

Routing::Results Routing::combine(const at::Tensor& y, const MaybeTensor& weights, bool needs_grad,
                                  bool async) const {
  return sum(Kind::kCombine, flag(needs_grad, kRowsNeedGrad), y, weights, std::nullopt, {}, async);
}

Routing::Results Routing::dispatch_backward(const at::Tensor& rows, const MaybeTensor& weights,
                                            bool async) const {
  return sum(Kind::kDispatchBackward, 0, rows, std::nullopt, weights, {}, async);
}

Routing::Results Routing::sum(Kind kind, uint8_t flags, const at::Tensor& y, const MaybeTensor& weights,
                              const MaybeTensor& values, const Ends& ends, bool async) const {
  const bool forward = kind == Kind::kCombine;
  check_rows(forward ? "y" : "the gradient of routed.x", y, header_.rows);
  check_row_dtype(forward ? "y" : "the gradient of routed.x", y);
  check_weights("weights", weights, header_.rows);
  check_weights(forward ? "weights" : "the gradient of routed.weights", values, header_.rows);
  const at::Tensor rows = dense(y);
  const MaybeTensor row_weights = dense_if_any(weights);
  const MaybeTensor row_values = dense_if_any(values);
  const at::Tensor out = ends.out ? *ends.out : allocate({header_.tokens, y.size(1)}, y.scalar_type());
  const MaybeTensor slots =
      values ? MaybeTensor(allocate({header_.tokens, header_.top_k}, at::kFloat)) : std::nullopt;
  auto check_end = [&](const char* argument, const at::Tensor& tensor) {
    check_rows(argument, tensor, header_.tokens);
    TORCH_CHECK_VALUE(tensor.size(1) == y.size(1) && tensor.dtype() == y.dtype(), argument,
                      " must have the width and dtype of the rows");
  };
  check_end("out", out);
  TORCH_CHECK_VALUE(is_dense(out), "out must be contiguous");
  TORCH_CHECK_VALUE(ends.biases.size() <= (is_open() ? 2 : 0), "there are too many biases");
  std::array<MaybeTensor, 2> biases;
  for (size_t i = 0; i < ends.biases.size(); ++i) {
    check_end("a bias", ends.biases[i]);
    biases[i] = dense(ends.biases[i]);
  }
  flags |= flag(weights.has_value(), kWeighted) | flag(values.has_value(), kWeightsNeedGrad);
  const Signature mark = signature(kind, y, flags, ends.biases.size());
  const Summing::Arguments arguments{.plan = plan(),
                                     .dtype = dtype_of(y),
                                     .row_bytes = row_bytes(y),
                                     .rows = data_of(rows),
                                     .tokens = data_of(out),
                                     .weights = data_of<float>(row_weights),
                                     .returns_values = values.has_value(),
                                     .row_values = data_of<float>(row_values),
                                     .slot_values = data_of<float>(slots),
                                     .bias_count = static_cast<int>(ends.biases.size()),
                                     .biases = {data_of(biases[0]), data_of(biases[1])}};
  return {out, slots,
          run(forward ? "crossdock:combine" : "crossdock:dispatch_backward", async,
              {rows, row_weights, row_values, biases[0], biases[1], out, slots},
              [=](Engine& engine) { engine.run({mark}, combine_job(engine.geometry(), arguments)); })};
}

std::array<at::Tensor, 4> Routing::origins() const {
  TORCH_CHECK_VALUE(is_open(), "this routing has not kept its rows' origins");
  const Plan parts = plan();
  auto view = [](const at::Tensor& whole, const void* first, int64_t words) {
    return whole.narrow(0, static_cast<const int32_t*>(first) - data_of<int32_t>(whole), words);
  };
  const at::Tensor& received = tensors_.received;
  return {view(tensors_.sent, parts.ledger.first_entries, parts.placement.ranks + 1),
          view(received, parts.entries, parts.rows), view(received, parts.ledger.entry_tokens, parts.rows),
          view(received, parts.slots, ceil_div(parts.rows, 4)).view(at::kByte).narrow(0, 0, parts.rows)};
}

Routing::Results Routing::combine_backward(const at::Tensor& gradient, const MaybeTensor& weights,
                                           const MaybeTensor& y, bool async) const {
  check_rows("the gradient of combine's result", gradient, header_.tokens);
  check_row_dtype("the gradient of combine's result", gradient);
  check_weights("weights", weights, header_.rows);
  const at::Tensor tokens = dense(gradient);
  const MaybeTensor row_weights = dense_if_any(weights);
  const MaybeTensor partners = dense_if_any(y);
  const at::Tensor rows = allocate({header_.rows, gradient.size(1)}, gradient.scalar_type());
  TORCH_CHECK_VALUE(!y || (weights && y->sizes() == rows.sizes() && y->options().type_equal(rows.options())),
                    "y does not match the gradient of combine's result");
  const MaybeTensor dots = y ? MaybeTensor(allocate(header_.rows, at::kFloat)) : std::nullopt;
  const uint64_t bytes = row_bytes(gradient);
  Spreading::Arguments arguments{.plan = plan(),
                                 .row_bytes = bytes,
                                 .tokens = data_of(tokens),
                                 .rows = data_of(rows),
                                 .scaling = {dtype_of(gradient), data_of<float>(row_weights),
                                             data_of(partners), bytes, data_of<float>(dots)}};
  auto body = [arguments, dots, mark = signature(Kind::kCombineBackward, gradient, 0),
               scaled = weights.has_value()](Engine& engine) mutable {
    at::Tensor of_pieces;
    if (const int64_t pieces = Spreading::dot_pieces(engine.geometry(), arguments.plan, arguments.row_bytes);
        dots && pieces > 1) {
      of_pieces = at::empty({pieces, arguments.plan.rows}, dots->options());
      arguments.scaling.dots = data_of<float>(of_pieces);
    }
    engine.run({mark}, dispatch_job(engine.geometry(), arguments, scaled));
    if (at::Tensor total = dots.value_or(at::Tensor()); of_pieces.defined()) {
      at::sum_out(total, of_pieces, 0);
    }
  };
  return {rows, dots,
          run("crossdock:combine_backward", async, {tokens, row_weights, partners, rows, dots}, body)};
}

Routing::Results Routing::dispatch_again(Freight freight, bool async) const {
  check_rows("x", freight.tokens, header_.tokens);
  TORCH_CHECK_VALUE(is_open() || !freight.has_scales(), "this routing was made without scales");
  freight.allocate(header_.rows, header_.rows_per_expert);
  const Signature mark = signature(Kind::kDispatch, freight.tokens, 0, freight.hash() + 1);
  const Spreading::Arguments arguments{.plan = plan(),
                                       .row_bytes = freight.row_bytes(),
                                       .tokens = data_of(freight.tokens),
                                       .rows = data_of(freight.rows),
                                       .scales = freight.scales()};
  return {freight.rows, freight.row_scales,
          run("crossdock:dispatch", async,
              {freight.tokens, freight.token_scales(), freight.rows, freight.row_scales},
              [=](Engine& engine) { engine.run({mark}, dispatch_job(engine.geometry(), arguments)); })};
}

at::Tensor Routing::weights_of_rows(const at::Tensor& weights) const {
  check_weights("topk_weights", weights, {header_.tokens, header_.top_k});
  const Freight freight(weights.narrow(1, 0, 0), weights, {.by_slot = true});
  return dispatch_again(freight, /*async=*/false).side.value_or(at::Tensor()).flatten();
}

}  // namespace crossdock
