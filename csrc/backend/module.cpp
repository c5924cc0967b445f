// The Python module crossdock._native. python/crossdock/_native.pyi has its types.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "backend/dispatching.h"
#include "backend/ids.h"
#include "backend/process_group.h"
#include "kernels/command_rate.h"
#include "transport/survey.h"

namespace crossdock {
namespace {

namespace py = pybind11;
using BackendPtr = c10::intrusive_ptr<Backend>;
using StorePtr = c10::intrusive_ptr<c10d::Store>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// `global_ranks` is empty for the default group.
BackendPtr make_backend(const StorePtr& store, const std::string& group, int rank, int size,
                        std::vector<int> global_ranks, std::chrono::milliseconds timeout,
                        const Settings& settings,
                        const std::variant<std::string, BackendPtr>& attempt_or_world) {
  const bool is_world = global_ranks.empty();
  for (int member = 0; is_world && member < size; ++member) {
    global_ranks.push_back(member);
  }
  const auto* world = std::get_if<BackendPtr>(&attempt_or_world);
  return Backend::create({store, Roster{group, rank, global_ranks, {}}, timeout, settings,
                          world != nullptr ? (*world)->attempt() : std::get<std::string>(attempt_or_world),
                          world != nullptr ? (*world)->world() : nullptr, is_world});
}

// What split_group copies and hands back. Python cannot copy its base.
struct SplitOptions : c10d::Backend::Options {
  explicit SplitOptions(const Options& options) : Options(options) {}
};

void translate_error(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Error& error) {
    const py::object type = py::module_::import("crossdock._error").attr("Error");
    py::set_error(type, type(error.what(), error.ranks()));
  }
}

void bind_backend(py::module_& module) {
  py::class_<Settings>(module, "Settings")
      .def(py::init(&read_settings))
      .def_readonly("window_bytes", &Settings::window_bytes)
      .def_readonly("num_sms", &Settings::num_sms)
      .def_readonly("peer_access", &Settings::peer_access)
      .def_readonly("host_id", &Settings::host_id)
      .def_readonly("ifname", &Settings::ifname)
      .def_readwrite("bulk_copies", &Settings::bulk_copies)
      .def_readwrite("loses_peer_writes", &Settings::loses_peer_writes)
      .def_readwrite("first_sequence", &Settings::first_sequence)
      .def_readwrite("max_depth", &Settings::max_depth);

  py::class_<SplitOptions, c10d::Backend::Options, c10::intrusive_ptr<SplitOptions>>(module, "SplitOptions")
      .def("__deepcopy__", [](const SplitOptions& options, const py::dict& /*memo*/) {
        return c10::make_intrusive<SplitOptions>(options);
      });

  py::class_<Backend, c10d::Backend, BackendPtr>(module, "Backend")
      .def_static("create", &make_backend, WithoutGil())
      .def_property_readonly(
          "options",
          [](Backend& backend) { return c10::make_intrusive<SplitOptions>(*backend.getBackendOptions()); })
      // For the ranks that a new group leaves out, which have nothing to do.
      .def("perform_nocolor_split", [](Backend& /*backend*/, at::Device /*device*/) {})
      .def("reserve", &Backend::reserve, WithoutGil())
      .def("release", &Backend::release, WithoutGil())
      .def_property_readonly("id", &Backend::id)
      .def("status", &Backend::status, WithoutGil())
      .def("check", &Backend::check, WithoutGil())
      .def(
          "stats",
          [](Backend& backend) {
            const Traffic stats = backend.stats();
            return std::tuple(stats.window_bytes, stats.peer_bytes_sent, stats.network_bytes_sent,
                              stats.network);
          },
          WithoutGil());

  // Returned as its base, unbound: PyTorch checks `type(group) is ProcessGroup`.
  module.def("make_process_group", [](const StorePtr& store, const BackendPtr& backend) {
    return c10::intrusive_ptr<c10d::ProcessGroup>(c10::make_intrusive<ProcessGroup>(store, backend));
  });
  module.def("watch_for_interrupts", &watch_for_interrupts);
  module.def("view_jobs_here", &view_jobs_here, WithoutGil());
  module.attr("JOURNAL_LENGTH") = Journal::kLength;
  module.def("shut_down_all", &Backend::shut_down_all, WithoutGil());
#ifdef CROSSDOCK_WITH_CUDA
  module.def("commands_per_second", &gpu::commands_per_second, WithoutGil());
#endif
}

using Passed = std::tuple<at::Tensor, MaybeTensor, WorkPtr>;

// A routing is its three tensors.
Routing routing_of(const std::array<at::Tensor, 3>& tensors) {
  return Routing({tensors[0], tensors[1], tensors[2]});
}

template <class... Arguments>
auto pass(Routing::Results (Routing::*method)(Arguments...) const) {
  return [method](const std::array<at::Tensor, 3>& routing, const Arguments&... arguments) {
    const Routing::Results results = (routing_of(routing).*method)(arguments...);
    return Passed(results.main, results.side, results.work);
  };
}

Freight freight_of(const at::Tensor& x, const MaybeTensor& scales, uint8_t format, bool column_major) {
  return {x, scales, {static_cast<ScaleFormat>(format), column_major}};
}

void bind_routing(py::module_& module) {
  module.def("combine", pass(&Routing::combine), WithoutGil());
  module.def("dispatch_backward", pass(&Routing::dispatch_backward), WithoutGil());
  module.def("combine_backward", pass(&Routing::combine_backward), WithoutGil());
  module.def(
      "dispatch_again",
      [](const std::array<at::Tensor, 3>& routing, const at::Tensor& x, const MaybeTensor& scales,
         uint8_t format, bool column_major, bool async) {
        return pass(&Routing::dispatch_again)(routing, freight_of(x, scales, format, column_major), async);
      },
      WithoutGil());
  module.def(
      "dispatch",
      [](const at::Tensor& x, const MaybeTensor& weights, const at::Tensor& ids, const MaybeTensor& scales,
         const MaybeTensor& replicas, const std::array<int64_t, 6>& experts, std::optional<int64_t> capacity,
         int64_t align, bool apart, uint8_t format, bool column_major, bool rows_need_grad,
         bool weights_need_grad, bool async) {
        const auto [group, ranks, count, held, seats, hash] = experts;
        const Dispatched d = dispatch({group, static_cast<int>(count), static_cast<int>(held), replicas,
                                       static_cast<int>(seats), static_cast<uint64_t>(hash)},
                                      freight_of(x, scales, format, column_major), ids, weights,
                                      {capacity, align, apart, rows_need_grad, weights_need_grad, async});
        return std::tuple(d.rows, d.scales, d.weights, d.offsets, d.counts, d.routing.header, d.routing.sent,
                          d.routing.received, d.work);
      },
      WithoutGil());
  module.def(
      "dispatch_traced",
      [](const at::Tensor& x, const MaybeTensor& scales, const at::Tensor& ids, const MaybeTensor& weights,
         const std::tuple<int64_t, int, int>& experts, std::optional<int64_t> capacity, int64_t align,
         bool apart, uint8_t format, bool column_major, bool by_rank) {
        const auto [group, count, held] = experts;
        const Dispatched d = dispatch(
            {.group = group, .count = count, .held = held, .seats = count},
            freight_of(x, scales, format, column_major), ids, weights,
            {.capacity = capacity, .align = align, .apart = apart, .traced = true, .by_rank = by_rank});
        return std::tuple(d.rows, d.scales, d.ids, d.weights, d.offsets, d.counts,
                          std::array{d.routing.header, d.routing.sent, d.routing.received}, d.counts_on_host);
      },
      WithoutGil());
  module.def(
      "sum",
      [](const std::array<at::Tensor, 3>& routing, const at::Tensor& y, const MaybeTensor& weights,
         const MaybeTensor& values, const std::vector<at::Tensor>& biases, const MaybeTensor& out) {
        return pass(&Routing::sum)(routing, Kind::kCombine, 0, y, weights, values, {biases, out},
                                   /*async=*/false);
      },
      WithoutGil());
  module.def("origins",
             [](const std::array<at::Tensor, 3>& routing) { return routing_of(routing).origins(); });
  module.def(
      "weights_of_rows",
      [](const std::array<at::Tensor, 3>& routing, const at::Tensor& weights) {
        return routing_of(routing).weights_of_rows(weights);
      },
      WithoutGil());
  module.def("count_ids", &count_ids, WithoutGil());
  module.def("first_expert",
             [](int experts, int ranks, int rank) { return Placement{experts, ranks}.first(rank); });
  module.attr("MAX_EXPERTS") = kMaxExperts;
  module.attr("MAX_TOP_K") = kMaxTopK;
  module.attr("HEADER_WORDS") = sizeof(Routing::Header) / sizeof(int64_t);
}

}  // namespace
}  // namespace crossdock

PYBIND11_MODULE(_native, module) {
  pybind11::module_::import("torch.distributed");
  pybind11::register_exception_translator(&crossdock::translate_error);
  crossdock::bind_backend(module);
  crossdock::bind_routing(module);
}
