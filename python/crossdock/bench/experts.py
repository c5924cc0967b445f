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
from crossdock.bench.timing import holds_everywhere, microseconds


@dataclass
class Shape:
    tokens: int
    hidden: int
    experts: int
    top_k: int


class Contender(Protocol):
    applies_weights: bool

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Any]:
        """Returns the rows, each local expert's end offset, and whatever combine needs."""

    def combine(self, y: Tensor, handle: Any) -> Tensor: ...


class Ours:
    applies_weights = True

    def __init__(self, shape: Shape) -> None:
        self.ep = crossdock.ExpertParallel(shape.experts)

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Any]:
        routed = self.ep.dispatch(x, ids, weights)
        return routed.x, routed.offsets, routed

    def combine(self, y: Tensor, handle: Any) -> Tensor:
        return self.ep.combine(y, handle, weights=handle.weights)


class AllToAll:
    """What a framework does without a library: sort, exchange counts, all_to_all, and sort again."""

    applies_weights = True

    def __init__(self, shape: Shape, group: dist.ProcessGroup) -> None:
        if shape.experts % group.size() != 0:
            raise ValueError("the ranks do not divide the experts")
        self.shape, self.group = shape, group

    def _exchange(self, tensor: Tensor, received: list[int], sent: list[int]) -> Tensor:
        out = tensor.new_empty(sum(received), *tensor.shape[1:])
        dist.all_to_all_single(out, tensor, received, sent, self.group)
        return out

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Any]:
        by_expert = ids.flatten().argsort(stable=True)
        sending = torch.bincount(ids.flatten(), minlength=self.shape.experts).view(self.group.size(), -1)
        coming = torch.empty_like(sending)
        dist.all_to_all_single(coming, sending, group=self.group)
        received, sent = torch.stack([coming, sending]).sum(2).tolist()
        rows = self._exchange(x[by_expert // self.shape.top_k], received, sent)
        experts = torch.arange(coming.shape[1], device=x.device).repeat(self.group.size())
        order = experts.repeat_interleave(coming.flatten(), output_size=len(rows)).argsort(stable=True)
        return (
            rows[order],
            coming.sum(0).cumsum(0),
            (order.argsort(), by_expert.argsort(), weights, received, sent),
        )

    def combine(self, y: Tensor, handle: Any) -> Tensor:
        by_source, by_token, weights, received, sent = handle
        slots = self._exchange(y[by_source], sent, received)[by_token].unflatten(0, weights.shape)
        return torch.bmm(weights[:, None].to(y.dtype), slots)[:, 0]


def _is_right(contender: Contender, shape: Shape, x: Tensor, ids: Tensor, weights: Tensor) -> bool:
    """Expert e multiplies by e % 3 - 1, so a row in the wrong place shows."""
    rows, ends, handle = contender.dispatch(x, ids, weights)
    row_numbers = torch.arange(len(rows), device=x.device)
    experts = crossdock.ExpertParallel(shape.experts).local_experts.start + torch.bucketize(
        row_numbers, ends, right=True
    )
    out = contender.combine(rows * (experts % 3 - 1)[:, None], handle)
    factors = (ids % 3 - 1) * (weights if contender.applies_weights else 1)
    return torch.allclose(out.float(), x.float() * factors.sum(1, keepdim=True), rtol=0.02, atol=0.15)


def time_experts(
    report: Report,
    contenders: dict[str, Contender],
    device: torch.device,
    shape: Shape,
    operations: list[str],
) -> None:
    torch.manual_seed(dist.get_rank())
    x = torch.randn(shape.tokens, shape.hidden, device=device, dtype=torch.bfloat16)
    weights, ids = torch.rand(shape.tokens, shape.experts, device=device).topk(shape.top_k)
    rows = {operation: Row(operation, f"{shape.tokens} tokens") for operation in operations}
    for name, contender in contenders.items():
        right = holds_everywhere(_is_right(contender, shape, x, ids, weights))
        for operation, row in rows.items():
            call: Callable[[], Any] = partial(contender.dispatch, x, ids, weights)
            if operation == "combine":
                y, _, handle = call()
                call = partial(contender.combine, y, handle)
            row.microseconds[name] = microseconds(call, device)
            row.wrong += [] if right else [name]
    for row in rows.values():
        report.add(row)
