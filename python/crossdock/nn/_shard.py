"""One rank's experts of a layer: their products, and their gradients beside data parallelism."""

import copy
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from crossdock._expert_parallel import ExpertParallel

ROW_MULTIPLE = 8  # grouped_mm takes rows of whole 16-byte vectors


class _Averaged(torch.autograd.Function):
    """An expert's gradient sums the losses of all ranks that sent it tokens, where DDP and FSDP2 average."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ranks: int, replica_group: dist.ProcessGroup | None) -> Tensor:
        ctx.ranks, ctx.replica_group = ranks, replica_group
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient = (gradient / ctx.ranks).contiguous()
        if ctx.replica_group is not None:
            dist.all_reduce(gradient, group=ctx.replica_group)
        return gradient, None, None


class Shard:
    """A module that has one as its `expert_shard` holds only expert weights in its own parameters."""

    def __init__(
        self, experts: int, group: dist.ProcessGroup | None, replica_group: dist.ProcessGroup | None
    ) -> None:
        self.ep = ExpertParallel(experts, group)
        self._replica_group = replica_group
        self._ranks = dist.get_world_size(group) * (1 if replica_group is None else replica_group.size())

    def __deepcopy__(self, memo: dict[int, object]) -> "Shard":
        return copy.copy(self)

    def weight(self, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        if not torch.compiler.is_compiling():
            wrapper = DistributedDataParallel._get_active_ddp_module()
            if wrapper is not None and not wrapper.parameters_to_ignore:
                raise RuntimeError(
                    "DistributedDataParallel would mix the ranks' experts: call "
                    "crossdock.nn.exclude_experts(model) before wrapping the model"
                )
        averaged: Tensor = _Averaged.apply(parameter, self._ranks, self._replica_group)
        return averaged.to(dtype)


def compute_dtype(parameter: Tensor) -> torch.dtype:
    """Autocast does not know grouped_mm, and tokens should travel in its dtype."""
    device = parameter.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else parameter.dtype


def grouped_product(rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    """Takes weights as [experts, in, out], of any size."""
    experts, inner, outer = weights.shape
    if experts == 0:
        return rows.new_empty((rows.shape[0], outer))
    if inner % ROW_MULTIPLE == 0 and outer % ROW_MULTIPLE == 0:
        return F.grouped_mm(rows, weights, offs=offsets)
    more_in, more_out = -inner % ROW_MULTIPLE, -outer % ROW_MULTIPLE
    weights = F.pad(weights, (0, more_out, 0, more_in))
    return F.grouped_mm(F.pad(rows, (0, more_in)), weights, offs=offsets)[:, :outer]


def exclude_experts(model: nn.Module) -> set[nn.Parameter]:
    """Has DistributedDataParallel leave the experts alone, and returns them for FSDP2's `ignored_params`."""
    experts = {
        parameter
        for module in model.modules()
        if hasattr(module, "expert_shard")
        for parameter in module.parameters(recurse=False)
    }
    names = {
        name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter in experts
    }
    # DDP knows a root module's own parameters by both names.
    names.update([f".{name}" for name in names if "." not in name])
    names.update(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sorted(names))
    return experts
