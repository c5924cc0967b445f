"""Whole training steps, and the making of a group."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from crossdock.bench.collectives import Groups
from crossdock.bench.report import Report, Row
from crossdock.bench.timing import RUNS, holds_everywhere, microseconds, ranks_per_gpu, slowest_seconds

LAYERS = 8
# Few tokens, so that the collectives are much of a step.
TOKENS = 16
WIDTH = {"cuda": 2048, "cpu": 512}


def _fsdp2(model: nn.Sequential, group: dist.ProcessGroup, device: torch.device) -> nn.Module:
    # At the top, it would slow the start of `doctor` and `status` too.
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(group, device.type)
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    return model


WRAPPERS: dict[str, Callable[..., nn.Module]] = {
    "ddp_step": lambda model, group, _: nn.parallel.DistributedDataParallel(model, process_group=group),
    "fsdp2_step": _fsdp2,
}


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss: Tensor = (model(x) - x).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


def time_step(report: Report, groups: Groups, device: torch.device, operation: str) -> None:
    """A step must change the output as it does in one process that has every rank's batch."""
    width = WIDTH[device.type]
    torch.manual_seed(0)
    batches = torch.randn(dist.get_world_size(), TOKENS, width, device=device)
    mine = batches[dist.get_rank()]

    def after_a_step(
        wrap: Callable[[nn.Sequential], nn.Module], x: Tensor
    ) -> tuple[Callable[[], Tensor], Tensor]:
        torch.manual_seed(1)
        model = wrap(nn.Sequential(*(nn.Linear(width, width, device=device) for _ in range(LAYERS))))
        step = partial(_step, model, torch.optim.SGD(model.parameters(), lr=1.0), x)
        with torch.no_grad():
            before = model(mine)
        step()
        with torch.no_grad():
            return step, model(mine) - before

    expected = after_a_step(lambda model: model, batches)[1]
    row = Row(operation, variant=f"{LAYERS} layers of {width} x {width}")
    for name, group in groups.items():
        step, change = after_a_step(lambda model: WRAPPERS[operation](model, group, device), mine)  # noqa: B023
        if not holds_everywhere(bool((change - expected).norm() <= 0.01 * expected.norm())):
            row.wrong.append(name)
        row.microseconds[name] = microseconds(step, device)
    report.add(row)


def _start_group(backend: str, device: torch.device) -> tuple[float, int]:
    """The seconds from new_group to the first result, and the bytes of GPU memory taken."""
    tensor = torch.zeros(1, device=device)
    made: list[Any] = []

    def start() -> None:
        made.append(dist.new_group(backend=backend))
        dist.all_reduce(tensor, group=made[0])

    def free_bytes() -> int:
        dist.barrier()
        return torch.cuda.mem_get_info()[0] if device.type == "cuda" else 0

    before = free_bytes()
    seconds = slowest_seconds(start, 1, device)
    taken = before - free_bytes()
    dist.barrier()
    dist.destroy_process_group(made[0])
    return seconds, taken


def time_start_up(report: Report, groups: Groups, device: torch.device) -> None:
    """Each library is already loaded."""
    row = Row("start_up")
    for name in groups:
        seconds, taken = zip(*(_start_group(name.lower(), device) for _ in range(RUNS)), strict=True)
        row.microseconds[name] = 1e6 * statistics.median(seconds)
        if device.type == "cuda":
            report.note(f"{name} takes {max(taken) / ranks_per_gpu() / 2**20:.0f} MiB of GPU memory a rank.")
    report.add(row)
