"""Dispatch and combine among the experts' own work."""

import torch
import torch.nn.functional as F
from torch import Tensor

import crossdock
from crossdock.bench.experts import Contender, Shape
from crossdock.bench.report import OURS, Report
from crossdock.bench.timing import holds_everywhere, microseconds
from crossdock.nn._shard import grouped_product


def time_layer(
    report: Report, contenders: dict[str, Contender], device: torch.device, shape: Shape, expert_hidden: int
) -> None:
    """SwiGLU experts, forward and backward. The others' results are checked against the last contender's."""
    x, ids, weights = shape.make_tokens(device)
    held = len(crossdock.ExpertParallel(shape.experts).local_experts)
    sizes = (shape.hidden, 2 * expert_hidden), (expert_hidden, shape.hidden)
    gate_up, down = (x.new_empty(held, *size).normal_(std=size[0] ** -0.5) for size in sizes)
    leaves = [tensor.requires_grad_() for tensor in (x, weights, gate_up, down)]

    def step(contender: Contender) -> Tensor:
        rows, ends, handle = contender.dispatch(x, ids, weights)
        gate, up = grouped_product(rows, gate_up, ends).chunk(2, -1)
        out = contender.combine(grouped_product(F.silu(gate) * up, down, ends), handle)
        return torch.autograd.grad(out, leaves, x.detach(), allow_unused=True)[0].float()

    row, expected = shape.row("layer"), step(list(contenders.values())[-1])
    for name, contender in contenders.items():
        if not holds_everywhere(bool((step(contender) - expected).norm() <= 0.02 * expected.norm())):
            row.wrong.append(name)
        row.microseconds[name] = microseconds(lambda: step(contender), device)  # noqa: B023
    report.add(row)


def time_overlap(report: Report, device: torch.device, shape: Shape, expert_hidden: int) -> None:
    """A dispatch with async_op=True, beside a product with the work of the experts' first."""
    torch.cuda.empty_cache()
    x, ids, weights = shape.make_tokens(device)
    ep = crossdock.ExpertParallel(shape.experts)
    capacity = ep.max_rows(shape.tokens, shape.top_k)
    matrix = x.new_empty(shape.hidden, 2 * expert_hidden * shape.top_k).normal_()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]

    def both() -> None:
        pending = ep.dispatch(x, ids, weights, capacity=capacity, async_op=True)
        events[0].record()
        x @ matrix
        events[1].record()
        pending.wait()

    calls = {
        "dispatch alone": lambda: ep.dispatch(x, ids, weights, capacity=capacity),
        "GEMM alone": lambda: x @ matrix,
        "both": both,
    }
    times = {case: microseconds(call, device) for case, call in calls.items()}
    for case, time in times.items():
        row = shape.row("overlap", case)
        row.microseconds[OURS] = time
        report.add(row)
    dispatch, product, together = times.values()
    report.note(
        f"That hides {(dispatch + product - together) / dispatch:.0%} of the dispatch, "
        "and rank 0's last GEMM "
        f"took {1000 * events[0].elapsed_time(events[1]) / product:.2f} times as long."
    )
