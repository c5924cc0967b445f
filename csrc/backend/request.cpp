#include "backend/request.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>

namespace crossdock {
namespace {

ReduceOp translate(const c10d::ReduceOp& op) {
  // In the order of c10d's values. The last is PREMUL_SUM.
  constexpr std::array kOps{ReduceOp::kSum, ReduceOp::kAverage, ReduceOp::kProduct,
                            ReduceOp::kMin, ReduceOp::kMax,     ReduceOp::kAnd,
                            ReduceOp::kOr,  ReduceOp::kXor,     ReduceOp::kSum};
  TORCH_CHECK_VALUE(op.op_ < kOps.size(), "op is not a reduce op");
  return kOps[op.op_];
}

bool overlap(Span a, Span b) {
  return a.bytes > 0 && b.bytes > 0 && a.data < b.data + b.bytes && b.data < a.data + a.bytes;
}

}  // namespace

Side Side::whole(const at::Tensor& tensor, int only) {
  check_strided(tensor);
  Side side;
  side.tensors_ = {tensor};
  side.bytes_ = tensor.nbytes();
  side.only_ = only;
  return side;
}

Side Side::split(const char* argument, const at::Tensor& tensor, int ranks,
                 const std::vector<int64_t>& lengths) {
  Side side = whole(tensor);
  if (lengths.empty()) {
    TORCH_CHECK_VALUE(tensor.numel() % ranks == 0, argument, " has ", tensor.numel(), " elements, which ",
                      ranks, " ranks cannot share equally");
    side.bytes_ /= ranks;
    side.stride_ = static_cast<int64_t>(side.bytes_);
    return side;
  }
  const int64_t rows = tensor.dim() > 0 ? tensor.size(0) : 1;
  const bool in_range = std::ranges::all_of(lengths, [&](int64_t n) { return n >= 0 && n <= rows; });
  TORCH_CHECK_VALUE(std::ssize(lengths) == ranks && in_range && c10::sum_integers(lengths) == rows, argument,
                    "_split_sizes must be ", ranks, " sizes that add up to the ", rows, " rows of ", argument,
                    ", not ", c10::IntArrayRef(lengths));
  for (const int64_t length : lengths) {
    side.uneven_bytes_.push_back(rows > 0 ? tensor.nbytes() / rows * length : 0);
  }
  return side;
}

Side Side::listed(const char* argument, const std::vector<at::Tensor>& tensors, int ranks) {
  TORCH_CHECK_VALUE(std::ssize(tensors) == ranks, argument, " must have one tensor for each of the ", ranks,
                    " ranks, not ", tensors.size());
  Side side;
  side.tensors_ = tensors;
  for (const at::Tensor& tensor : tensors) {
    side.uneven_bytes_.push_back(whole(tensor).bytes_);
  }
  return side;
}

int64_t Side::elements() const {
  int64_t total = 0;
  for (const at::Tensor& tensor : tensors_) {
    total += tensor.numel();
  }
  return total;
}

uint64_t Side::bytes_for(int peer) const {
  if (!uneven_bytes_.empty()) {
    return uneven_bytes_[peer];
  }
  return only_ == Spans::kEveryone || only_ == peer ? bytes_ : 0;
}

Spans Side::spans(const std::vector<at::Tensor>& stand_ins, std::vector<Span>& table) const {
  if (stand_ins.empty()) {
    return {};
  }
  std::byte* next = span_of(stand_ins[0]).data;
  const int64_t widening = stand_ins[0].element_size() / tensors_[0].element_size();
  if (uneven_bytes_.empty()) {
    return {
        .first = {next, bytes_ * widening}, .stride = stride_ * widening, .table = nullptr, .only = only_};
  }
  table.clear();
  bool regular = true;
  for (size_t peer = 0; peer < uneven_bytes_.size(); ++peer) {
    table.push_back(
        {stand_ins.size() > 1 ? span_of(stand_ins[peer]).data : next, uneven_bytes_[peer] * widening});
    regular = regular && table[peer].data == next && table[peer].bytes == table[0].bytes;
    next += table[peer].bytes;
  }
  // A table costs a GPU one more launch.
  return regular ? Spans{.first = table[0], .stride = static_cast<int64_t>(table[0].bytes)}
                 : Spans{.first = {}, .table = table.data()};
}

Request::Request(Signature signature, Side sent, Side received, int rank, const c10d::ReduceOp* op)
    : signature_(signature), sent_(std::move(sent)), received_(std::move(received)), rank_(rank) {
  const char* operation = name(signature.kind);
  const at::Tensor& first = example();
  for (const Side* side : {&sent_, &received_}) {
    for (const at::Tensor& tensor : side->tensors()) {
      TORCH_CHECK_VALUE(tensor.device() == first.device(), "the tensors of ", operation,
                        " must be on one device, not ", first.device(), " and ", tensor.device());
      TORCH_CHECK_TYPE(tensor.dtype() == first.dtype(), "the tensors of ", operation,
                       " must have one dtype, not ", first.dtype(), " and ", tensor.dtype());
    }
  }
  TORCH_CHECK_VALUE(sent_.bytes_for(rank) == received_.bytes_for(rank), "in ", operation,
                    ", this rank's own part of the input has ", sent_.bytes_for(rank) / first.itemsize(),
                    " elements, but its part of the output has ",
                    received_.bytes_for(rank) / first.itemsize());
  signature_.dtype = dtype_of(first);
  if (op != nullptr) {
    signature_.op = translate(*op);
    arithmetic_ = Arithmetic(signature_.op, first.scalar_type());
    if (op->op_ == c10d::ReduceOp::PREMUL_SUM) {
      factor_ = c10::static_intrusive_pointer_cast<c10d::NCCLPreMulSumSupplement>(op->supplement_);
      TORCH_CHECK_TYPE(factor_ && first.is_floating_point(),
                       "PREMUL_SUM needs a factor and floating-point tensors");
    }
  }
}

const at::Tensor& Request::example() const {
  return (sent_.tensors().empty() ? received_ : sent_).tensors().front();
}

// Working in place is safe only on a rank's own part.
bool Request::results_overwrite_inputs(const Operation& operation, int ranks) const {
  const auto shares_storage = [&](const at::Tensor& result) {
    return std::ranges::any_of(sent_.tensors(),
                               [&](const at::Tensor& input) { return input.is_alias_of(result); });
  };
  if (signature_.kind == Kind::kAllReduce || std::ranges::none_of(received_.tensors(), shares_storage)) {
    return false;
  }
  const std::byte* own = operation.received[rank_].data;
  for (int writer = 0; writer < ranks; ++writer) {
    for (int reader = 0; reader < ranks; ++reader) {
      const Span result = operation.received[writer];
      const Span input = operation.sent[reader];
      const bool in_place = operation.received[rank_].bytes > 0 && result.data == own && input.data == own &&
                            operation.sent[rank_].data == own && (reduction().is_copy() || reader == rank_);
      if (!in_place && overlap(result, input)) {
        return true;
      }
    }
  }
  return false;
}

at::Tensor Request::scaled(const at::Tensor& tensor) const {
  if (!factor_) {
    return tensor;
  }
  // PyTorch has no arithmetic on 8-bit floats.
  const at::Tensor wide = tensor.itemsize() == 1 ? tensor.to(at::kFloat) : tensor;
  const at::Tensor& factor = factor_->tensor_factor;
  return (factor.defined() ? wide.mul(factor.reshape({})) : wide.mul(factor_->double_factor))
      .to(tensor.dtype());
}

Request::Staged::Staged(const Request& request, int ranks, bool in_stages)
    : request_(request), arithmetic_(in_stages ? request.arithmetic_.in_stages() : request.arithmetic_) {
  // Collectives are invisible to autograd.
  const c10::InferenceMode inference;
  const Side& sent = request.sent_;
  for (const at::Tensor& tensor : sent.tensors()) {
    inputs_.push_back(dense(arithmetic_.widen(request.scaled(tensor))));
  }
  for (const at::Tensor& tensor : request.received_.tensors()) {
    if (inputs_.size() == 1 && tensor.is_same(sent.tensors()[0]) &&
        request.signature_.kind != Kind::kAllToAll) {
      results_.push_back(inputs_[0]);
    } else if (arithmetic_.converts()) {
      results_.push_back(fresh(tensor.sizes(), tensor.options().dtype(arithmetic_.carrier())));
    } else {
      results_.push_back(dense_like(tensor));
    }
  }
  operation = {request.signature_, sent.spans(inputs_, sent_table_),
               request.received_.spans(results_, received_table_)};
  if (request.results_overwrite_inputs(operation, ranks)) {
    for (at::Tensor& input : inputs_) {
      input = input.clone();
    }
    operation.sent = sent.spans(inputs_, sent_table_);
  }
}

void Request::Staged::deliver() const {
  for (size_t i = 0; i < results_.size(); ++i) {
    copy_back(request_.received_.tensors()[i], arithmetic_.narrow(results_[i]));
  }
}

void Request::perform(Engine& engine) const {
  const Geometry& geometry = engine.geometry();
  const Staged staged(*this, geometry.ranks(), geometry.atlas != nullptr);
  engine.run(staged.operation, choose_algorithm(geometry, staged.operation, staged.reduction()));
  staged.deliver();
}

}  // namespace crossdock
