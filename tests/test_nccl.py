"""CUDA collectives that are handed to NCCL."""

import os

import crossdock
import pytest
import torch
import torch.distributed as dist
from reference import Case, check_collectives, check_layer
from test_collectives import awkward_tensors, lists_and_roots
from test_messages import rings

SHARES_GPUS = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
NEEDS_THREE = pytest.mark.skipif(
    torch.cuda.device_count() < 3 and not SHARES_GPUS, reason="needs three GPUs, or an NCCL that shares one"
)


def handed_over(me):
    for async_op in (False, True):
        for elements in (0, 5, 70001):
            check_collectives(me, elements, async_op=async_op)
        lists_and_roots(me, 1000, async_op)
    assert crossdock.stats()["window_bytes"] == 0
    awkward_tensors(me, 1000)

    # What NCCL lacks stays ours.
    bits = torch.tensor([1 << me.rank], device=me.device)
    dist.all_reduce(bits, dist.ReduceOp.BOR)
    assert bits.item() == 7
    assert crossdock.stats()["window_bytes"] > 0
    check_layer(me, Case((30, 9), 64, 6, 2))
    rings(me, "batch")
    ranks = [None] * me.size
    dist.all_gather_object(ranks, me.rank)
    assert ranks == [0, 1, 2]


@NEEDS_THREE
def test_nccl_runs_what_it_can_and_the_rest_stays(run_cuda):
    run_cuda(handed_over, 3, collectives=" NCCL")


def refused(me):
    with pytest.raises(crossdock.Error, match="NCCL could not start"):
        dist.all_reduce(torch.ones(1, device=me.device))
    dist.barrier()


@pytest.mark.skipif(torch.cuda.device_count() > 1 or SHARES_GPUS, reason="needs NCCL to refuse a shared GPU")
def test_every_rank_hears_why_nccl_did_not_start(run_cuda):
    run_cuda(refused, 2, collectives="nccl")


def test_cpu_tensors_stay_ours(run_cpu):
    run_cpu(check_collectives, 2, 5, collectives="nccl")
