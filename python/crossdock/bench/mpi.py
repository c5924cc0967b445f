"""MPI as a peer for CPU tensors, where mpirun has started the ranks."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from crossdock.bench.calls import Others, Tensors

NAME = "MPI"
VARIABLES = {
    "RANK": "RANK",
    "WORLD_SIZE": "SIZE",
    "LOCAL_RANK": "LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "LOCAL_SIZE",
}


def has_started_us() -> bool:
    return "OMPI_COMM_WORLD_RANK" in os.environ


def stand_in_for_torchrun() -> None:
    os.environ.update({ours: os.environ[f"OMPI_COMM_WORLD_{theirs}"] for ours, theirs in VARIABLES.items()})
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    torch.set_num_threads(1)


def world() -> Any:
    from mpi4py import MPI

    return MPI.COMM_WORLD


def counterpart(operation: str, data: Tensors | Others) -> Callable[[], object] | None:
    """MPI's call that leaves the same result in `data`, if it has one."""
    from mpi4py.MPI import IN_PLACE

    ranks = world()
    if isinstance(data, Others):

        def gather_objects() -> None:
            data.all[:] = ranks.allgather(data.mine)

        return {"barrier": ranks.Barrier, "all_gather_object": gather_objects}.get(operation)
    if data.mine.dtype in (torch.bfloat16, torch.float16):
        return None
    mine, out = data.mine.numpy(), data.out.numpy()
    after, before = (ranks.rank + 1) % ranks.size, (ranks.rank - 1) % ranks.size
    calls = {
        "all_reduce": partial(ranks.Allreduce, IN_PLACE, mine),
        "reduce": partial(ranks.Reduce, *((mine, None) if ranks.rank else (IN_PLACE, mine))),
        "broadcast": partial(ranks.Bcast, mine),
        "all_gather": partial(ranks.Allgather, mine[0], out),
        "gather": partial(ranks.Gather, mine[0], out),
        "scatter": partial(ranks.Scatter, mine, out[0]),
        "reduce_scatter": partial(ranks.Reduce_scatter_block, mine, out[0]),
        "all_to_all": partial(ranks.Alltoall, mine, out),
        "batch_isend_irecv": partial(ranks.Sendrecv, mine, after, 0, out, before),
    }
    return calls.get(operation)
