"""Dispatch and combine, with their gradients."""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from crossdock import _native
from crossdock._group import backend_of


@dataclass(eq=False, slots=True)
class Routed:
    """The rows that this rank's experts must process, ordered by expert, source rank, token and slot."""

    x: Tensor
    weights: Tensor | None
    offsets: Tensor
    counts: Tensor
    _routing: _native.Routing = field(repr=False)
    # An empty output of dispatch that combine takes as an input, so that both backward passes run
    # even on a rank whose y does not depend on its rows.
    _link: Tensor | None = field(repr=False)


class _Dispatch(torch.autograd.Function):
    """Ties results that dispatch has already computed to its inputs."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, topk_weights: Tensor | None, routed: Routed
    ) -> tuple[Tensor | None, ...]:
        ctx.routing = routed._routing
        unneeded = zip((routed.x, routed.weights), ctx.needs_input_grad, strict=False)
        ctx.mark_non_differentiable(*(out for out, needed in unneeded if out is not None and not needed))
        # Zeros stand in for an unused output, but only where they must travel.
        ctx.set_materialize_grads(False)
        ctx.rows = routed.x.shape, routed.x.dtype, routed.x.device
        return routed.x, routed.weights, x.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, rows: Tensor | None, weights: Tensor | None, _link: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        shape, dtype, device = ctx.rows
        if ctx.needs_input_grad[0] and rows is None:
            rows = torch.zeros(shape, dtype=dtype, device=device)
        if ctx.needs_input_grad[1] and weights is None:
            weights = torch.zeros(shape[0], dtype=torch.float32, device=device)
        return *ctx.routing.dispatch_backward(rows, weights), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y: Tensor, weights: Tensor | None, _link: Tensor | None, routing: _native.Routing
    ) -> Tensor:
        ctx.routing = routing
        ctx.save_for_backward(weights, y if ctx.needs_input_grad[1] else None)
        return routing.combine(y, weights, True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.routing.combine_backward(gradient, *ctx.saved_tensors), None, None


def _tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    return value


def _as_float32(name: str, weights: Tensor | None) -> Tensor | None:
    if weights is None or not _tensor(name, weights).is_floating_point():
        return weights
    return weights.float()


def _needs_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


class ExpertParallel:
    """Sends tokens to the ranks that hold their experts, and brings the results back.

    Experts lie in consecutive blocks; the first `num_experts % ranks` ranks hold one more. Every rank
    of the group must make the same calls in the same order, backward passes included.
    """

    def __init__(self, num_experts: int, group: dist.ProcessGroup | None = None) -> None:
        try:
            self.num_experts = operator.index(num_experts)
        except TypeError:
            raise TypeError(f"num_experts must be an int, not {type(num_experts).__name__}") from None
        if not 1 <= self.num_experts <= _native.MAX_EXPERTS:
            raise ValueError(f"num_experts must be from 1 to {_native.MAX_EXPERTS}, not {num_experts}")
        self.group = group
        self._backend = backend_of(group)
        rank, ranks = self._backend.rank(), self._backend.size()
        self.local_experts = range(
            *(_native.first_expert(self.num_experts, ranks, r) for r in (rank, rank + 1))
        )

    def __deepcopy__(self, memo: dict[int, object]) -> "ExpertParallel":
        """It holds no state of its own, so a copy of a model can share it."""
        return self

    def dispatch(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor | None = None) -> Routed:
        """Takes x as [tokens, hidden], and ids and weights as [tokens, k]. An id of -1 selects nothing."""
        weights = _as_float32("topk_weights", topk_weights)
        needs = _needs_grad(_tensor("x", x)), _needs_grad(weights)
        routing, rows, row_weights, offsets, counts = _native.dispatch(
            self._backend, self.num_experts, x, _tensor("topk_ids", topk_ids), weights, *needs
        )
        routed = Routed(rows, row_weights, offsets, counts, routing, None)
        if any(needs):
            routed.x, routed.weights, routed._link = _Dispatch.apply(x, weights, routed)
        if topk_weights is not None and routed.weights is not None and weights is not topk_weights:
            routed.weights = routed.weights.to(topk_weights.dtype)
        return routed

    def combine(self, y: Tensor, routed: Routed, *, weights: Tensor | None) -> Tensor:
        """Returns, for each token, the sum of its rows of y, each times its weight if there are any."""
        if not isinstance(routed, Routed):
            raise TypeError(f"routed must be the result of dispatch, not {type(routed).__name__}")
        if not routed._routing.belongs_to(self._backend, self.num_experts):
            raise ValueError("routed comes from a dispatch on another group or with another num_experts")
        weights = _as_float32("weights", weights)
        if _needs_grad(_tensor("y", y)) or _needs_grad(weights) or _needs_grad(routed._link):
            out: Tensor = _Combine.apply(y, weights, routed._link, routed._routing)
            return out
        return routed._routing.combine(y, weights, False)
