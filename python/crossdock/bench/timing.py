"""How every figure is taken: back-to-back calls, the slowest rank, the median of three runs."""

import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

RUNS = 3
SECONDS_PER_RUN = 0.05
CALLS_PER_GRAPH = 20


def ranks_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def ranks_per_gpu() -> int:
    return -(-ranks_here() // max(1, torch.cuda.device_count()))


def slowest_seconds(call: Callable[[], object], calls: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    dist.barrier()
    started = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize()
    seconds = torch.tensor(time.perf_counter() - started, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item() / calls


def microseconds(call: Callable[[], object], device: torch.device, *, graph: bool = False) -> float:
    """The time of one call. All ranks must call this together."""
    call()
    if graph:
        captured = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, make CUDA calls meanwhile.
        with torch.cuda.graph(captured, capture_error_mode="thread_local"):
            for _ in range(CALLS_PER_GRAPH):
                call()
        return microseconds(captured.replay, device) / CALLS_PER_GRAPH
    calls = max(1, min(5000, round(SECONDS_PER_RUN / slowest_seconds(call, 2, device))))
    return 1e6 * statistics.median(slowest_seconds(call, calls, device) for _ in range(RUNS))


def floor(touched: float, device: torch.device, *, graph: bool = False) -> float:
    """The time in which all ranks at once read and write that many bytes each, by a plain copy."""
    source = torch.ones(max(1, int(touched / 2)), dtype=torch.uint8, device=device)
    target, threads = torch.empty_like(source), torch.get_num_threads()
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks_here()))
    time = microseconds(lambda: target.copy_(source), device, graph=graph)
    torch.set_num_threads(threads)
    return time


def holds_everywhere(condition: bool) -> bool:
    vote = torch.tensor(condition)
    dist.all_reduce(vote, dist.ReduceOp.MIN)
    return bool(vote)
