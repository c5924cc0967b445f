"""Dispatch and combine, to and from rows ordered by expert, with the routing plan included."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

import crossdock
from crossdock.bench.report import Report, Row
from crossdock.bench.timing import floor, holds_everywhere, microseconds

ROUTINGS = ("uniform", "skewed", "one-rank")


@dataclass
class Shape:
    tokens: int
    hidden: int
    experts: int
    top_k: int
    exact: bool = True  # or with room for the worst case, and no wait for the GPU
    fp8: bool = False  # the tokens are e4m3 with scales already
    routing: str = "uniform"

    def row(self, operation: str, *variants: str) -> Row:
        own = "no sync" * (not self.exact), "FP8" * self.fp8, self.routing * (self.routing != "uniform")
        return Row(operation, self.tokens, "tokens", ", ".join(filter(None, own + variants)))

    def make_tokens(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """With their ids and weights."""
        popularity = torch.ones(self.experts)
        if self.routing == "skewed":
            popularity /= 1 + torch.randperm(self.experts, generator=torch.Generator().manual_seed(0))
        elif self.routing == "one-rank":
            popularity[-(-self.experts // dist.get_world_size()) :] = 1e-20
        torch.manual_seed(dist.get_rank())
        x = torch.randn(self.tokens, self.hidden, device=device, dtype=torch.bfloat16)
        ids = popularity.to(device).expand(self.tokens, -1).multinomial(self.top_k)
        return x, ids, torch.rand(ids.shape, device=device)

    def as_input(self, x: Tensor) -> Any:
        scales = torch.ones(self.tokens, -(-self.hidden // 128), device=x.device)
        return (x.to(torch.float8_e4m3fn), scales) if self.fp8 else x


class Contender(Protocol):
    applies_weights: bool

    def dispatch(self, x: Any, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Any]:
        """Returns the rows, each local expert's end offset, and whatever combine needs."""

    def combine(self, y: Tensor, handle: Any) -> Tensor: ...


class Ours:
    applies_weights = True

    def __init__(self, shape: Shape) -> None:
        self.ep = crossdock.ExpertParallel(shape.experts)
        self.capacity = None if shape.exact else self.ep.max_rows(shape.tokens, shape.top_k)

    def dispatch(self, x: Any, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Any]:
        routed = self.ep.dispatch(x, ids, weights, capacity=self.capacity)
        return routed.x, routed.offsets, routed

    def combine(self, y: Tensor, handle: Any) -> Tensor:
        return self.ep.combine(y, handle, weights=handle.weights)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, received: list[int], sent: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.way_back = sent, received, group
        out = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(gradient, *ctx.way_back), None, None, None


class AllToAll:
    """What a framework does without a library: sort, exchange counts, all_to_all, and sort again."""

    applies_weights = True

    def __init__(self, shape: Shape, group: dist.ProcessGroup) -> None:
        if shape.experts % group.size() != 0:
            raise ValueError("the ranks do not divide the experts")
        self.shape, self.group = shape, group

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Any]:
        by_expert = ids.flatten().argsort(stable=True)
        sending = torch.bincount(ids.flatten(), minlength=self.shape.experts).view(self.group.size(), -1)
        coming = torch.empty_like(sending)
        dist.all_to_all_single(coming, sending, group=self.group)
        received, sent = torch.stack([coming, sending]).sum(2).tolist()
        rows = _Exchange.apply(x[by_expert // self.shape.top_k], received, sent, self.group)
        experts = torch.arange(coming.shape[1], device=x.device).repeat(self.group.size())
        order = experts.repeat_interleave(coming.flatten(), output_size=len(rows)).argsort(stable=True)
        return (
            rows[order],
            coming.sum(0).cumsum(0, dtype=torch.int32),
            (order.argsort(), by_expert.argsort(), weights, received, sent),
        )

    def combine(self, y: Tensor, handle: Any) -> Tensor:
        by_source, by_token, weights, received, sent = handle
        slots = _Exchange.apply(y[by_source], sent, received, self.group)[by_token].unflatten(
            0, weights.shape
        )
        return torch.bmm(weights[:, None].to(y.dtype), slots)[:, 0]


def _is_right(contender: Contender, shape: Shape, x: Any, ids: Tensor, weights: Tensor) -> bool:
    """Expert e multiplies by e % 3 - 1, so a row in the wrong place shows."""
    rows, ends, handle = contender.dispatch(x, ids, weights)
    rows, x = rows.bfloat16(), x[0] if shape.fp8 else x
    row_numbers = torch.arange(len(rows), device=x.device)
    experts = min(crossdock.ExpertParallel(shape.experts).local_experts, default=0) + torch.bucketize(
        row_numbers, ends, right=True
    )
    out = contender.combine(rows.mul_((experts % 3 - 1)[:, None]), handle)
    factors = (ids % 3 - 1) * (weights if contender.applies_weights else 1)
    return torch.allclose(out.float(), x.float() * factors.sum(1, keepdim=True), rtol=0.02, atol=0.15)


def time_passes(
    report: Report,
    contenders: dict[str, Any],
    device: torch.device,
    shape: Shape,
    operations: list[str],
    *,
    is_right: Callable[..., bool] = _is_right,
    rows_per_token: float | None = None,
) -> None:
    x, ids, weights = shape.make_tokens(device)
    x = shape.as_input(x)
    touched = shape.tokens * shape.hidden * (1 if shape.fp8 else 2) * (1 + (rows_per_token or shape.top_k))
    modes = {"": False, "graph": True} if device.type == "cuda" and not shape.exact else {"": False}
    wrong = [
        name
        for name, each in contenders.items()
        if not holds_everywhere(is_right(each, shape, x, ids, weights))
    ]

    def time(contender: Contender, combines: bool, graph: bool) -> float:
        # With a capacity one set of rows is gigabytes, and ranks that share a GPU cannot free each other's.
        torch.cuda.empty_cache()
        call: Callable[[], Any] = partial(contender.dispatch, x, ids, weights)
        if combines:
            y, _, handle = call()
            call = partial(contender.combine, y, handle)
        return microseconds(call, device, graph=graph)

    for operation in operations:
        combines = operation.startswith("combine")
        for variant, graph in {} if combines and shape.fp8 else modes.items():
            row = shape.row(operation, variant)
            row.wrong, row.floor = wrong, floor(touched, device, graph=graph)
            for name, contender in contenders.items():
                row.microseconds[name] = time(contender, combines, graph)
            report.add(row)
