"""torch.distributed's operations, on each backend's group."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from crossdock.bench import mpi
from crossdock.bench.calls import Call, Others, Tensors, operations_of
from crossdock.bench.report import OURS, Report, Row
from crossdock.bench.timing import floor, holds_everywhere, microseconds

TENSOR_OPERATIONS = operations_of(Tensors)
OTHER_OPERATIONS = operations_of(Others)
LACKING = {"NCCL": ("monitored_barrier", "all_reduce_sparse")}

Groups = dict[str, dist.ProcessGroup]


def _buffers_touched(operation: str, ranks: int) -> float:
    """How many full buffers the average rank must read or write."""
    return {
        "broadcast": 1,
        "all_to_all_uneven": 1.5,
        **dict.fromkeys(["reduce", "all_gather", "reduce_scatter"], 1 + 1 / ranks),
        **dict.fromkeys(["gather", "scatter"], 2 / ranks),
    }.get(operation.removesuffix("_list").removesuffix("_coalesced"), 2)


@dataclass
class Collectives:
    report: Report
    groups: Groups
    with_mpi: bool
    device: torch.device

    def _modes(self) -> dict[str, bool]:
        return {"graph": True, "eager": False} if self.device.type == "cuda" else {"": False}

    def _measure(self, row: Row, make: Callable[[], Tensors | Others], graph: bool) -> None:
        for name in [*self.groups, *[mpi.NAME] * self.with_mpi]:
            data = make()
            call: Call = getattr(data, row.operation)()
            run = (
                partial(call.run, group=self.groups[name])
                if name in self.groups
                else mpi.counterpart(row.operation, data)
            )
            if run is None or row.operation in LACKING.get(name, ()):
                continue
            run()
            if not holds_everywhere(call.is_right()):
                row.wrong.append(name)
            row.microseconds[name] = microseconds(run, self.device, graph=graph)
        self.report.add(row)

    def time_tensors(self, operation: str, size: int, dtype: torch.dtype, misaligned: bool) -> None:
        """`size` is that of the full buffer, which has at least an element for each rank."""
        ranks = dist.get_world_size()
        elements = max(1, size // (ranks * dtype.itemsize))
        touched = ranks * elements * dtype.itemsize * _buffers_touched(operation, ranks)
        for variant, graph in self._modes().items():
            row = Row(operation, size, variant=variant, floor=floor(touched, self.device, graph=graph))
            self._measure(row, partial(Tensors, elements, self.device, dtype, int(misaligned)), graph)

    def time_other(self, operation: str) -> None:
        self._measure(Row(operation), partial(Others, self.device), graph=False)

    def time_checks(self) -> None:
        """An operation with no data is its launch and checks, so it bounds what those add to any other."""
        nothing = torch.empty(0, device=self.device)
        for variant, graph in self._modes().items():
            time = microseconds(partial(dist.all_reduce, nothing), self.device, graph=graph)
            self.report.add(Row("checks", 0, variant=variant, microseconds={OURS: time}))
