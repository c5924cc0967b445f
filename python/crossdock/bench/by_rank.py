"""DeepEP V1's normal mode, which has one row for each token and rank, through either library."""

import importlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import crossdock
from crossdock.bench import experts
from crossdock.bench.experts import Shape
from crossdock.bench.report import OURS, Report
from crossdock.bench.timing import ranks_per_gpu

BUFFER_BYTES = 1 << 30


class ByRank:
    def __init__(self, shape: Shape, module: str, group: Any) -> None:
        kind = importlib.import_module(module).Buffer
        sms = crossdock.Options()._settings().num_sms or kind.num_sms
        if torch.cuda.is_initialized():
            # DeepEP's blocks come in pairs, and those of all ranks must be running at once.
            sms = (
                min(sms, torch.cuda.get_device_properties().multi_processor_count // ranks_per_gpu()) // 2 * 2
            )
        kind.set_num_sms(sms)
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


def _is_right(contender: ByRank, shape: Shape, x: Any, ids: Tensor, weights: Tensor) -> bool:
    rows, in_rank, handle = contender.dispatch(x, ids, weights)
    expected = (x[0] if shape.fp8 else x).float() * in_rank.sum(1, keepdim=True)
    return torch.allclose(contender.combine(rows.bfloat16(), handle).float(), expected, rtol=0.01)


def time_passes(
    report: Report, contenders: dict[str, ByRank], device: torch.device, shape: Shape, operations: list[str]
) -> None:
    per_rank = contenders[OURS].buffer.get_dispatch_layout(shape.make_tokens(device)[1], shape.experts)[0]
    rows = float(per_rank.sum() / shape.tokens)
    experts.time_passes(
        report, contenders, device, shape, operations, is_right=_is_right, rows_per_token=rows
    )
