// Each collective, as the messages that this rank sends and receives.
#include <ATen/record_function.h>

#include "backend/backend.h"
#include "backend/request.h"
#include "backend/sparse.h"

namespace crossdock {
namespace {

using c10d::OpType;

Signature signature(Kind kind, int64_t elements, uint16_t root = 0) {
  return {.kind = kind, .root = root, .elements = static_cast<uint64_t>(elements)};
}

// The root's list for a gather or scatter, whose other ranks know only their own length.
Side rooted_list(const char* argument, const std::vector<Backend::Tensors>& lists, const at::Tensor& like,
                 int ranks) {
  for (const at::Tensor& tensor : only_one(lists)) {
    TORCH_CHECK_VALUE(tensor.numel() == like.numel(), "each tensor in ", argument, " must have ",
                      like.numel(), " elements, not ", tensor.numel());
  }
  return Side::listed(argument, only_one(lists), ranks);
}

template <class Make>
std::vector<Request> for_pairs(const Backend::Tensors& outputs, const Backend::Tensors& inputs, Make make) {
  TORCH_CHECK_VALUE(!inputs.empty() && outputs.size() == inputs.size(), "there are ", inputs.size(),
                    " inputs and ", outputs.size(), " outputs");
  std::vector<Request> requests;
  requests.reserve(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    requests.push_back(make(outputs[i], inputs[i]));
  }
  return requests;
}

}  // namespace

template <class CollectiveOptions>
WorkPtr Backend::perform(const char* title, OpType type, const CollectiveOptions& opts,
                         std::vector<Request> requests) {
  Call call{title, type, requests.front().example().device(), opts.asyncOp, opts.timeout, {}, {}};
  for (const Request& request : requests) {
    TORCH_CHECK_VALUE(request.example().device() == call.device, "the tensors must be on one device");
    // A profiler wants the shapes.
    if (call.async || at::hasCallbacks()) {
      const Tensors& inputs = request.sent().tensors();
      const Tensors& results = request.received().tensors();
      call.inputs.insert(call.inputs.end(), inputs.begin(), inputs.end());
      call.results.insert(call.results.end(), results.begin(), results.end());
    }
  }
  Queue& queue = admit(call);
  return join_batch(queue.submit_collective(std::move(call), std::move(requests)));
}

uint16_t Backend::checked_root(int64_t root) const {
  TORCH_CHECK_VALUE(root >= 0 && root < size_, "the root must be one of the group's ", size_, " ranks, not ",
                    root);
  return static_cast<uint16_t>(root);
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return only_one(tensors).is_sparse() ? allreduce_sparse(tensors, opts)
                                       : allreduce_coalesced(tensors, {opts});
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  const at::Tensor& tensor = only_one(tensors);
  TORCH_CHECK_TYPE(tensor.is_sparse(), "crossdock takes sparse tensors only as COO");
  TORCH_CHECK_VALUE(opts.reduceOp == c10d::ReduceOp::SUM, "a sparse all_reduce takes only op sum");
  return submit({"crossdock:all_reduce",
                 OpType::_ALLREDUCE_SPARSE,
                 tensor.device(),
                 opts.asyncOp,
                 opts.timeout,
                 {tensor._indices(), tensor._values()},
                 tensors},
                [tensor](Engine& engine) { sum_sparse(engine, tensor); });
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) {
  auto make = [&](const at::Tensor& tensor, const at::Tensor& /*same*/) {
    return Request(signature(Kind::kAllReduce, tensor.numel()), Side::whole(tensor), Side::whole(tensor),
                   rank_, &opts.reduceOp);
  };
  return perform("crossdock:all_reduce", OpType::ALLREDUCE, opts, for_pairs(tensors, tensors, make));
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  const at::Tensor& tensor = only_one(tensors);
  const uint16_t root = checked_root(opts.rootRank);
  return perform("crossdock:broadcast", OpType::BROADCAST, opts,
                 {Request(signature(Kind::kBroadcast, tensor.numel(), root),
                          rank_ == root ? Side::whole(tensor) : Side(), Side::whole(tensor, root), rank_)});
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  const at::Tensor& tensor = only_one(tensors);
  const uint16_t root = checked_root(opts.rootRank);
  return perform("crossdock:reduce", OpType::REDUCE, opts,
                 {Request(signature(Kind::kReduce, tensor.numel(), root), Side::whole(tensor, root),
                          rank_ == root ? Side::whole(tensor) : Side(), rank_, &opts.reduceOp)});
}

WorkPtr Backend::allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& opts) {
  const Side gathered = Side::listed("tensor_list", only_one(outputs), size_);
  return perform("crossdock:all_gather", OpType::ALLGATHER, opts,
                 {Request(signature(Kind::kAllGather, gathered.elements()), Side::whole(only_one(inputs)),
                          gathered, rank_)});
}

// `outputs` has a list for each rank, with a tensor for each input.
WorkPtr Backend::allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& opts) {
  TORCH_CHECK_VALUE(!inputs.empty(), "input_tensor_list is empty");
  std::vector<Request> requests;
  for (size_t i = 0; i < inputs.size(); ++i) {
    Tensors column;
    for (const Tensors& list : outputs) {
      TORCH_CHECK_VALUE(list.size() == inputs.size(), "each list in output_tensor_lists must have ",
                        inputs.size(), " tensors, like input_tensor_list, not ", list.size());
      column.push_back(list[i]);
    }
    const Side gathered = Side::listed("output_tensor_lists", column, size_);
    requests.emplace_back(signature(Kind::kAllGather, gathered.elements()), Side::whole(inputs[i]), gathered,
                          rank_);
  }
  return perform("crossdock:all_gather", OpType::ALLGATHER_COALESCED, opts, std::move(requests));
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& opts) {
  Tensors outputs{output};
  Tensors inputs{input};
  return allgather_into_tensor_coalesced(outputs, inputs, opts);
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& opts) {
  auto make = [&](const at::Tensor& output, const at::Tensor& input) {
    return Request(signature(Kind::kAllGather, output.numel()), Side::whole(input),
                   Side::split("output", output, size_), rank_);
  };
  return perform("crossdock:all_gather", OpType::_ALLGATHER_BASE, opts, for_pairs(outputs, inputs, make));
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                                const c10d::ReduceScatterOptions& opts) {
  const Side scattered = Side::listed("input_list", only_one(inputs), size_);
  return perform("crossdock:reduce_scatter", OpType::REDUCE_SCATTER, opts,
                 {Request(signature(Kind::kReduceScatter, scattered.elements()), scattered,
                          Side::whole(only_one(outputs)), rank_, &opts.reduceOp)});
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& opts) {
  Tensors outputs{output};
  Tensors inputs{input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, opts);
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& opts) {
  auto make = [&](const at::Tensor& output, const at::Tensor& input) {
    return Request(signature(Kind::kReduceScatter, input.numel()), Side::split("input", input, size_),
                   Side::whole(output), rank_, &opts.reduceOp);
  };
  return perform("crossdock:reduce_scatter", OpType::_REDUCE_SCATTER_BASE, opts,
                 for_pairs(outputs, inputs, make));
}

WorkPtr Backend::gather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::GatherOptions& opts) {
  const at::Tensor& input = only_one(inputs);
  const uint16_t root = checked_root(opts.rootRank);
  return perform(
      "crossdock:gather", OpType::GATHER, opts,
      {Request(signature(Kind::kGather, input.numel(), root), Side::whole(input, root),
               rank_ == root ? rooted_list("gather_list", outputs, input, size_) : Side(), rank_)});
}

#if TORCH_VERSION_MINOR >= 14
WorkPtr Backend::gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& opts) {
  const uint16_t root = checked_root(opts.rootRank);
  return perform("crossdock:gather", OpType::GATHER, opts,
                 {Request(signature(Kind::kGather, input.numel(), root), Side::whole(input, root),
                          rank_ == root ? Side::split("output", output, size_) : Side(), rank_)});
}
#endif

WorkPtr Backend::scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ScatterOptions& opts) {
  const at::Tensor& output = only_one(outputs);
  const uint16_t root = checked_root(opts.rootRank);
  return perform("crossdock:scatter", OpType::SCATTER, opts,
                 {Request(signature(Kind::kScatter, output.numel(), root),
                          rank_ == root ? rooted_list("scatter_list", inputs, output, size_) : Side(),
                          Side::whole(output, root), rank_)});
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                               std::vector<int64_t>& input_splits, const c10d::AllToAllOptions& opts) {
  return perform("crossdock:all_to_all", OpType::ALLTOALL_BASE, opts,
                 {Request(signature(Kind::kAllToAll, 0), Side::split("input", input, size_, input_splits),
                          Side::split("output", output, size_, output_splits), rank_)});
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) {
  return perform("crossdock:all_to_all", OpType::ALLTOALL, opts,
                 {Request(signature(Kind::kAllToAll, 0), Side::listed("input_tensor_list", inputs, size_),
                          Side::listed("output_tensor_list", outputs, size_), rank_)});
}

// On the CPU, after the group's GPU work, if it has any.
WorkPtr Backend::barrier(const c10d::BarrierOptions& opts) {
  check_usable();
  return submit({"crossdock:barrier", OpType::BARRIER, at::kCPU, opts.asyncOp, opts.timeout, {}, {}},
                [this, await_gpu = queues_.size() > 1 ? queues_.back()->marker() : [] {}](Engine& engine) {
                  await_gpu();
                  queues_.back()->check();
                  engine.run({}, choose_algorithm(engine.geometry(), {}, {}));
                });
}

// Every barrier names all who miss it, on every rank. This adds the words that scripts know from Gloo.
void Backend::monitoredBarrier(const c10d::BarrierOptions& opts, bool /*wait_all_ranks*/) {
  check_usable();
  c10d::BarrierOptions blocking = opts;
  blocking.asyncOp = false;
  const auto deadline = Clock::now() + (opts.timeout.count() < 0 ? options_->timeout : opts.timeout);
  try {
    barrier(blocking);
  } catch (const Error& error) {
    std::string here = Clock::now() >= deadline ? "Rank 0 timed out in monitoredBarrier. " : "";
    if (rank_ != 0) {
      here =
          text("Rank ", rank_, " successfully reached monitoredBarrier, but received errors while waiting ",
               "for send/recv from rank 0 and the others. ");
    }
    throw Error(text(here, error.ranks().size() == 1 ? "Rank " : "Ranks ", c10::Join(", ", error.ranks()),
                     " failed to pass monitoredBarrier: ", error.what()),
                error.ranks());
  }
}

}  // namespace crossdock
