"""torch.distributed's operations, on each backend's group."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from crossdock.bench.calls import Call, Others, Tensors, operations_of
from crossdock.bench.report import OURS, Report, Row
from crossdock.bench.timing import holds_everywhere, microseconds

TENSOR_OPERATIONS = operations_of(Tensors)
OTHER_OPERATIONS = operations_of(Others)
LACKING = {"NCCL": ("monitored_barrier", "all_reduce_sparse")}

Groups = dict[str, dist.ProcessGroup]


def _describe_size(size: int) -> str:
    power = max(power for power in range(4) if size % 1024**power == 0)
    return f"{size // 1024**power} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _modes(device: torch.device) -> dict[str, bool]:
    return {", graph": True, ", eager": False} if device.type == "cuda" else {"": False}


def _measure(row: Row, groups: Groups, make: Callable[[], object], device: torch.device, graph: bool) -> Row:
    for name, group in groups.items():
        if row.operation in LACKING.get(name, ()):
            continue
        call: Call = getattr(make(), row.operation)()
        call.run(group=group)
        if not holds_everywhere(call.is_right()):
            row.wrong.append(name)
        row.microseconds[name] = microseconds(partial(call.run, group=group), device, graph=graph)
    return row


def time_tensors(report: Report, groups: Groups, device: torch.device, operation: str, size: int) -> None:
    """`size` is that of the full buffer."""
    elements = max(1, size // (dist.get_world_size() * (2 if device.type == "cuda" else 4)))
    for suffix, graph in _modes(device).items():
        row = Row(operation, _describe_size(size) + suffix)
        report.add(_measure(row, groups, partial(Tensors, elements, device), device, graph))


def time_checks(report: Report, device: torch.device) -> None:
    """An operation with no data is its launch and its checks, so it bounds what those add to any other."""
    nothing = torch.empty(0, device=device)
    for suffix, graph in _modes(device).items():
        row = Row("checks", "0 B" + suffix)
        row.microseconds[OURS] = microseconds(partial(dist.all_reduce, nothing), device, graph=graph)
        report.add(row)


def time_other(report: Report, groups: Groups, device: torch.device, operation: str) -> None:
    report.add(_measure(Row(operation, ""), groups, partial(Others, device), device, graph=False))
