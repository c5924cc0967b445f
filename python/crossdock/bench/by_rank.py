"""DeepEP V1's normal mode, which has one row for each token and rank, through either library."""

import importlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import crossdock
from crossdock.bench.experts import Shape

BUFFER_BYTES = 1 << 30


class ByRank:
    def __init__(self, shape: Shape, module: str, group: Any) -> None:
        kind = importlib.import_module(module).Buffer
        kind.set_num_sms(crossdock.Options()._settings().num_sms or kind.num_sms)
        self.buffer, self.experts = kind(group, BUFFER_BYTES), shape.experts
        self.worst = 0 if shape.exact else shape.tokens * dist.get_world_size()

    def dispatch(self, x: Any, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Any]:
        """Returns the rows, whether each token goes to each rank, and the handle."""
        per_rank, _, per_expert, in_rank, _ = self.buffer.get_dispatch_layout(ids, self.experts)
        rows, *_, handle, _ = self.buffer.dispatch(
            x, None, per_rank, None, in_rank, per_expert, ids, weights, num_worst_tokens=self.worst
        )
        return rows[0] if isinstance(rows, tuple) else rows, in_rank, handle

    def combine(self, y: Tensor, handle: Any) -> Tensor:
        out: Tensor = self.buffer.combine(y, handle)[0]
        return out


def is_right(contender: ByRank, shape: Shape, x: Any, ids: Tensor, weights: Tensor) -> bool:
    rows, in_rank, handle = contender.dispatch(x, ids, weights)
    expected = (x[0] if shape.fp8 else x).float() * in_rank.sum(1, keepdim=True)
    return torch.allclose(contender.combine(rows.bfloat16(), handle).float(), expected, rtol=0.01)


def rows_per_token(ours: ByRank, shape: Shape, device: torch.device) -> float:
    per_rank = ours.buffer.get_dispatch_layout(shape.make_tokens(device)[1], shape.experts)[0]
    return float(per_rank.sum() / shape.tokens)
