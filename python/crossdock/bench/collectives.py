"""Collectives, through torch.distributed, on each backend's group."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from crossdock.bench.report import Report, Row
from crossdock.bench.timing import holds_everywhere, microseconds

TENSOR_OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
OTHER_OPERATIONS = ("barrier", "all_gather_object")

Groups = dict[str, dist.ProcessGroup]


def _input_of(rank: int, elements: int, device: torch.device) -> Tensor:
    """Whole numbers, so that every backend must give the same sums."""
    generator = torch.Generator(device).manual_seed(rank)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    bound = max(1, 128 // dist.get_world_size())
    shape = dist.get_world_size(), elements
    return torch.randint(-bound, bound + 1, shape, generator=generator, device=device, dtype=dtype)


def _prepare(
    operation: str, elements: int, device: torch.device
) -> tuple[Callable[..., object], Tensor, Tensor]:
    """Returns the call, which takes a group, the tensor that it writes, and what that should become."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mine = _input_of(rank, elements, device)
    inputs = (_input_of(other, elements, device) for other in range(ranks))
    out = torch.empty_like(mine)
    if operation == "all_reduce":
        return partial(dist.all_reduce, mine), mine, sum(inputs, torch.zeros_like(mine))
    if operation == "broadcast":
        return partial(dist.broadcast, mine, 0), mine, next(inputs)
    if operation == "reduce_scatter":
        expected = sum((tensor[rank] for tensor in inputs), torch.zeros_like(out[0]))
        return partial(dist.reduce_scatter_tensor, out[0], mine.flatten()), out[0], expected
    if operation == "all_to_all":
        expected = torch.stack([tensor[rank].clone() for tensor in inputs])
        return partial(dist.all_to_all_single, out, mine), out, expected
    expected = torch.stack([tensor[0].clone() for tensor in inputs])
    return partial(dist.all_gather_into_tensor, out.flatten(), mine[0]), out, expected


def _describe_size(size: int) -> str:
    power = max(power for power in range(4) if size % 1024**power == 0)
    return f"{size // 1024**power} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def time_tensors(report: Report, groups: Groups, device: torch.device, operation: str, size: int) -> None:
    """`size` is that of the full buffer."""
    elements = max(1, size // (dist.get_world_size() * (2 if device.type == "cuda" else 4)))
    modes = {", graph": True, ", eager": False} if device.type == "cuda" else {"": False}
    for suffix, graph in modes.items():
        row = Row(operation, _describe_size(size) + suffix)
        for name, group in groups.items():
            call, result, expected = _prepare(operation, elements, device)
            call(group=group)
            if not holds_everywhere(torch.equal(result, expected)):
                row.wrong.append(name)
            row.microseconds[name] = microseconds(partial(call, group=group), device, graph=graph)
        report.add(row)


def time_other(report: Report, groups: Groups, device: torch.device, operation: str) -> None:
    row = Row(operation, "")
    expected = [{"rank": rank, "loss": rank / 2} for rank in range(dist.get_world_size())]
    for name, group in groups.items():
        call: Callable[[], object] = partial(dist.barrier, group)
        if operation == "all_gather_object":
            gathered: list[object] = [None] * len(expected)
            call = partial(dist.all_gather_object, gathered, expected[dist.get_rank()], group)
            call()
            if not holds_everywhere(gathered == expected):
                row.wrong.append(name)
        row.microseconds[name] = microseconds(call, device)
    report.add(row)
