"""Offsets beyond 32 bits."""

import os

import crossdock
import pytest
import torch
import torch.distributed as dist

BYTES = 2**32 + 17
MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def pattern(me, factor):
    """Its period divides no power of two."""
    period = (torch.arange(1_000_003, device=me.device) % 61 * factor).to(torch.uint8)
    return period.repeat(BYTES // len(period) + 1)[:BYTES]


def huge(me):
    mine, theirs = pattern(me, me.rank + 1), pattern(me, 2 - me.rank)
    out = torch.empty(2, BYTES, dtype=torch.uint8, device=me.device)
    dist.all_gather_into_tensor(out.flatten(), mine)
    assert torch.equal(out[me.rank], mine) and torch.equal(out[1 - me.rank], theirs)

    batch = [dist.P2POp(dist.isend, mine, 1 - me.rank), dist.P2POp(dist.irecv, out[me.rank], 1 - me.rank)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert torch.equal(out[me.rank], theirs)

    theirs += mine
    dist.all_reduce(mine)
    assert torch.equal(mine, theirs)
    del mine, theirs, out, batch, work
    torch.cuda.empty_cache()


@pytest.mark.skipif(MEMORY < 64 << 30, reason="needs 64 GiB of memory, on a GPU too")
def test_tensors_above_4_gib(run):
    run(huge, 2)


def to_one_rank(me):
    tokens, hidden, k = 20_000, 7168, 8
    token = torch.arange(me.size * tokens, device=me.device)[:, None]
    column = torch.arange(hidden, device=me.device)

    def rows(tokens):
        return (tokens % 29).bfloat16() + (column % 3).bfloat16()

    x = rows(token[me.rank * tokens :][:tokens])
    ep = crossdock.ExpertParallel(k * me.size)
    routed = ep.dispatch(x, torch.arange(k, device=me.device).expand(tokens, k))
    assert len(routed.x) == (320_000 if me.rank == 0 else 0)
    if me.rank == 0:
        everyone = rows(token)
        assert all(torch.equal(of_expert, everyone) for of_expert in routed.x.view(k, -1, hidden))
    assert torch.equal(ep.combine(routed.x, routed, weights=None), k * x)
    del routed
    torch.cuda.empty_cache()


@pytest.mark.skipif(MEMORY < 16 << 30, reason="needs 16 GiB of memory, on a GPU too")
@pytest.mark.long
def test_320_000_rows_for_one_rank(run):
    run(to_one_rank, 2)
