#include "backend/nccl.h"

#include <ATen/ops/from_blob.h>
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <future>

#include "backend/tensors.h"
#include "backend/torch_store.h"
#include "transport/cuda_calls.h"
#include "transport/nccl_choice.h"

namespace crossdock {
namespace {

namespace py = pybind11;
using TheirBackend = c10::intrusive_ptr<c10d::Backend>;

// On a thread that can be left behind, because NCCL's set-up has no deadline.
TheirBackend start(const Meeting& meeting, at::Device device, Clock::duration limit) {
  std::packaged_task<TheirBackend()> task([meeting, device] {
    const py::gil_scoped_acquire gil;
    try {
      return py::module_::import("crossdock._nccl")
          .attr("start")(TorchStore::keys_of(meeting), meeting.roster.rank, meeting.roster.size(),
                         meeting.timeout, device)
          .cast<TheirBackend>();
    } catch (const py::error_already_set& error) {
      throw Error(text("NCCL could not start: ", py::str(error.value()).cast<std::string>()));
    }
  });
  auto started = task.get_future();
  std::thread(std::move(task)).detach();
  const uint64_t began_ns = host_nanoseconds();
  for (const auto deadline = Clock::now() + limit;
       started.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready;) {
    if (is_interrupted(began_ns)) {
      throw interruption(meeting.roster);
    }
    if (Clock::now() > deadline) {
      throw Error("NCCL did not start within half of the group's timeout");
    }
  }
  return started.get();
}

template <class Options>
Options sync_options(std::chrono::milliseconds timeout) {
  Options options;
  options.asyncOp = false;
  options.timeout = timeout;
  return options;
}

}  // namespace

std::unique_ptr<Nccl> Nccl::start_if_chosen(const Meeting& meeting, const Settings& settings,
                                            at::Device device) {
  Mesh mesh(meeting);
  cudaDeviceProp gpu{};
  CROSSDOCK_CUDA_CALL(cudaGetDeviceProperties, &gpu, device.index());
  if (!chooses_nccl(mesh, settings, std::to_array(gpu.uuid.bytes))) {
    return nullptr;
  }
  TheirBackend backend;
  // Early enough to tell the others.
  const auto error = mesh.attempt([&] { backend = start(meeting, device, mesh.time_left() / 2); });
  if (error && backend) {
    backend->abort();
  }
  const bool asked = settings.collectives == Carrier::kNccl;
  if (error && asked) {
    throw Error(*error);
  }
  if (static std::atomic<bool> said = false; !asked && meeting.roster.rank == 0 && !said.exchange(true)) {
    say(error ? text(error->what(), ". CUDA collectives use TCP")
              : "crossdock: the hosts have no RDMA verbs, so NCCL runs the CUDA collectives",
        ". CROSSDOCK_COLLECTIVES=native or nccl silences this.");
  }
  return error ? nullptr
               : std::make_unique<Nccl>(std::move(backend), meeting.alarm, device, settings.on_error);
}

Nccl::Nccl(TheirBackend backend, std::shared_ptr<Alarm> alarm, at::Device device, OnError on_error)
    : backend_(std::move(backend)), alarm_(std::move(alarm)), device_(device), on_error_(on_error) {
  alarm_->add(*this);
}

Nccl::~Nccl() {
  alarm_->remove(*this);
  if (aborter_.joinable()) {
    aborter_.join();
  } else if (alarm_->is_raised()) {
    backend_->abort();
  } else {
    backend_->shutdown();
  }
}

// An abort lets later kernels see partial results, so it is only for those who check. It makes CUDA calls,
// which the caller must not.
void Nccl::end_waits() {
  if (on_error_ == OnError::kRaise) {
    aborter_ = std::thread([this] { backend_->abort(); });
  }
}

bool Nccl::takes(Reduction reduction) {
  constexpr std::array kTypes{DType::kFloat64, DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                              DType::kInt8,    DType::kUInt8,   DType::kInt32,   DType::kInt64};
  return reduction.is_copy() ||
         (reduction.op < ReduceOp::kAnd && std::ranges::contains(kTypes, reduction.dtype));
}

void Nccl::run(const Operation& operation, Reduction reduction, std::chrono::milliseconds timeout) {
  using Tensors = std::vector<at::Tensor>;
  const at::ScalarType type = reduction.is_copy() ? at::kByte : scalar_type_of(reduction.dtype);
  auto tensor_of = [&](Span span) {
    return at::for_blob(span.data, {static_cast<int64_t>(span.bytes / at::elementSize(type))})
        .options(at::dtype(type).device(device_))
        .target_device(device_)
        .make_tensor();
  };
  auto list_of = [&](const Spans& spans) {
    Tensors list(ranks());
    for (int peer = 0; peer < ranks(); ++peer) {
      list[peer] = tensor_of(spans[peer]);
    }
    return list;
  };
  auto whole_of = [&](const Spans& spans) {
    return tensor_of({spans.first.data, spans.first.bytes * ranks()});
  };
  auto reducing = [&](auto options) {
    constexpr std::array kOps{c10d::ReduceOp::SUM, c10d::ReduceOp::AVG, c10d::ReduceOp::PRODUCT,
                              c10d::ReduceOp::MIN, c10d::ReduceOp::MAX};
    options.reduceOp = kOps[std::to_underlying(reduction.op) - std::to_underlying(ReduceOp::kSum)];
    return options;
  };
  auto rooted = [&](auto options) {
    options.rootRank = operation.signature.root;
    return options;
  };

  const int rank = backend_->getRank();
  const int root = operation.signature.root;
  const Spans& sent = operation.sent;
  const Spans& received = operation.received;
  Tensors own;
  std::vector<Tensors> lists;
  c10::intrusive_ptr<c10d::Work> work;
  switch (operation.signature.kind) {
    case Kind::kAllReduce:
      work = backend_->allreduce(own = {tensor_of(received[rank])},
                                 reducing(sync_options<c10d::AllreduceOptions>(timeout)));
      break;
    case Kind::kBroadcast:
      work = backend_->broadcast(own = {tensor_of(received[root])},
                                 rooted(sync_options<c10d::BroadcastOptions>(timeout)));
      break;
    case Kind::kReduce:
      work = backend_->reduce(own = {tensor_of(sent[root])},
                              rooted(reducing(sync_options<c10d::ReduceOptions>(timeout))));
      break;
    case Kind::kAllGather: {
      const auto options = sync_options<c10d::AllgatherOptions>(timeout);
      own = {tensor_of(sent[rank])};
      at::Tensor whole = received.table == nullptr ? whole_of(received) : at::Tensor();
      work = whole.defined() ? backend_->_allgather_base(whole, own[0], options)
                             : backend_->allgather(lists = {list_of(received)}, own, options);
      break;
    }
    case Kind::kReduceScatter: {
      const auto options = reducing(sync_options<c10d::ReduceScatterOptions>(timeout));
      own = {tensor_of(received[rank])};
      at::Tensor whole = sent.table == nullptr ? whole_of(sent) : at::Tensor();
      work = whole.defined() ? backend_->_reduce_scatter_base(own[0], whole, options)
                             : backend_->reduce_scatter(own, lists = {list_of(sent)}, options);
      break;
    }
    case Kind::kGather:
      lists.assign(rank == root ? 1 : 0, list_of(received));
      work = backend_->gather(lists, own = {tensor_of(sent[root])},
                              rooted(sync_options<c10d::GatherOptions>(timeout)));
      break;
    case Kind::kScatter:
      lists.assign(rank == root ? 1 : 0, list_of(sent));
      work = backend_->scatter(own = {tensor_of(received[root])}, lists,
                               rooted(sync_options<c10d::ScatterOptions>(timeout)));
      break;
    default:
      lists = {list_of(received), list_of(sent)};
      work = backend_->alltoall(lists[0], lists[1], sync_options<c10d::AllToAllOptions>(timeout));
  }
  if (work) {
    work->wait();
  }
}

}  // namespace crossdock
