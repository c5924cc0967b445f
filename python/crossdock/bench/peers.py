"""The other libraries that are installed and can run here."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

import crossdock
from crossdock.bench import mpi
from crossdock.bench.by_rank import ByRank
from crossdock.bench.experts import AllToAll, Contender, Shape
from crossdock.bench.report import ADAPTER, OURS, Report
from crossdock.bench.timing import holds_everywhere

T = TypeVar("T")

NAMES = ("gloo", "nccl", "mpi", "all-to-all", "deepep")
OUR_DEEP_EP = "crossdock.compat.deep_ep"


def _attempt(report: Report, name: str, make: Callable[[], T]) -> dict[str, T]:
    """A peer that refuses this machine or shape is left out, with its reason."""
    made, reason = {}, "it failed on another rank"
    try:
        made[name] = make()
    except Exception as error:
        reason = (str(error).strip().splitlines() or [type(error).__name__])[-1]
    if holds_everywhere(bool(made)):
        return made
    report.note(f"{name} is left out: {reason}")
    return {}


def backend_groups(report: Report, device: torch.device, wanted: list[str]) -> dict[str, dist.ProcessGroup]:
    name = "NCCL" if device.type == "cuda" else "Gloo"

    def make() -> dist.ProcessGroup:
        group = dist.new_group(backend=name.lower())
        assert isinstance(group, dist.ProcessGroup)
        dist.all_reduce(torch.ones(1, device=device), group=group)
        return group

    return _attempt(report, name, make) if name.lower() in wanted else {}


def has_mpi(report: Report, device: torch.device, wanted: list[str]) -> bool:
    return (
        device.type == "cpu"
        and "mpi" in wanted
        and mpi.has_started_us()
        and bool(_attempt(report, mpi.NAME, mpi.world))
    )


def _has_deep_ep(groups: dict[str, dist.ProcessGroup], wanted: list[str]) -> bool:
    # Under CROSSDOCK_REPLACE the name is Crossdock's, which has no file.
    installed = "deepep" in wanted and "NCCL" in groups and importlib.util.find_spec("deep_ep")
    return bool(installed and installed.origin)


@functools.cache
def _group_for_deep_ep() -> Any:
    """For each Gloo group, DeepEP makes an NCCL communicator that it never frees."""
    return dist.new_group(backend="gloo")


class DeepEP:
    """DeepEP V2's calls, with rows ordered by expert, like ours."""

    applies_weights = False

    def __init__(self, shape: Shape, module: str) -> None:
        self.shape = shape
        self.budget = {"num_sms": crossdock.Options()._settings().num_sms, "num_qps": 1}
        self.buffer = importlib.import_module(module).ElasticBuffer(
            _group_for_deep_ep() if module == "deep_ep" else dist.group.WORLD,
            num_max_tokens_per_rank=shape.tokens,
            hidden=shape.hidden,
            num_topk=shape.top_k,
            allow_hybrid_mode=False,
        )

    def dispatch(self, x: Any, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Any]:
        rows, _, _, handle, _ = self.buffer.dispatch(
            x,
            topk_idx=ids,
            topk_weights=weights,
            num_experts=self.shape.experts,
            do_expand=True,
            do_cpu_sync=self.shape.exact,
            do_handle_copy=False,
            **self.budget,
        )
        return rows[0] if self.shape.fp8 else rows, handle.psum_num_recv_tokens_per_expert, handle

    def combine(self, y: Tensor, handle: Any) -> Tensor:
        out: Tensor = self.buffer.combine(y, handle, **self.budget)[0]
        return out


def expert_contenders(
    report: Report, groups: dict[str, dist.ProcessGroup], shape: Shape, wanted: list[str]
) -> dict[str, Contender]:
    contenders: dict[str, Contender] = {}
    if "deepep" in wanted:
        contenders[ADAPTER] = DeepEP(shape, OUR_DEEP_EP)
    if _has_deep_ep(groups, wanted):
        contenders |= _attempt(report, "DeepEP", lambda: DeepEP(shape, "deep_ep"))
    if "all-to-all" in wanted and shape.exact and not shape.fp8:
        # On another library's group where there is one.
        name, group = list(groups.items())[-1]
        contenders |= _attempt(report, f"all-to-all on {name}", lambda: AllToAll(shape, group))
    return contenders


def by_rank_contenders(
    report: Report, groups: dict[str, dist.ProcessGroup], shape: Shape, wanted: list[str]
) -> dict[str, ByRank]:
    contenders = {OURS: ByRank(shape, OUR_DEEP_EP, groups[OURS])}
    if _has_deep_ep(groups, wanted):
        contenders |= _attempt(report, "DeepEP", lambda: ByRank(shape, "deep_ep", _group_for_deep_ep()))
    return contenders
