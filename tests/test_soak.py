"""Long runs leave nothing behind, and counters wrap."""

import os
import random
import time
from pathlib import Path

import crossdock
import pytest
import torch
import torch.distributed as dist
from ranks import Pool, served_store
from reference import assert_equal, values

MIB = 2**20


def resources(me):
    crossdock.check()
    # A joined thread's entry can outlive the join.
    time.sleep(0.1)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    on_gpu = torch.cuda.memory_allocated() if me.device.type == "cuda" else 0
    threads = os.listdir("/proc/self/task")
    return resident + on_gpu, len(os.listdir("/proc/self/fd")), len(threads)


def assert_flat(before, after, slack):
    assert after[0] - before[0] < slack and after[1] <= before[1] and after[2] <= before[2], (before, after)


def mixed(me, count):
    """Every result goes into a running total of errors, so that a GPU's host need not wait for each."""
    choose = random.Random(0)
    errors = torch.zeros((), device=me.device)
    inputs = {size: [values(me, rank, (me.size, size)) for rank in range(me.size)] for size in (1, 40, 9000)}
    ep = crossdock.ExpertParallel(me.size)
    ids = torch.arange(me.size, device=me.device)[:, None]
    after, before = (me.rank + 1) % me.size, (me.rank - 1) % me.size
    dropped = []
    for step in range(count):
        everyone = inputs[choose.choices(list(inputs), [20, 20, 1])[0]]
        shift, kind = step % 97, choose.randrange(16)
        mine = everyone[me.rank] + shift
        if kind < 8:
            work, expected = dist.all_reduce(mine, async_op=kind > 1), sum(everyone) + me.size * shift
        elif kind < 12:
            work, expected = (
                dist.broadcast(mine, kind % me.size, async_op=True),
                everyone[kind % me.size] + shift,
            )
        elif kind < 14:
            work = dist.all_to_all_single(mine, mine.clone())
            expected = torch.stack([tensor[me.rank] for tensor in everyone]) + shift
        elif kind == 14:
            batch = [dist.P2POp(dist.isend, mine.clone(), after), dist.P2POp(dist.irecv, mine, before)]
            *sends, work = dist.batch_isend_irecv(batch)
            for send in sends:
                send.wait()
            expected = everyone[before] + shift
        else:
            routed = ep.dispatch(mine, ids)
            work, expected, mine = None, 2 * mine, ep.combine(2 * routed.x, routed, weights=None)
        if work is not None and kind < 12 and step % 2:
            dropped.append((mine, expected))
            continue
        if work is not None:
            work.wait()
        # The group's calls end in order.
        for result, right in [(mine, expected), *(dropped if kind != 14 else [])]:
            errors += (result != right).sum()
        dropped = dropped if kind == 14 else []
    assert_equal(errors, torch.zeros_like(errors))


@pytest.mark.parametrize("bits", [8, 15, 16, 24, 31, 32, 47])
def test_counters_wrap(run, bits):
    run(mixed, 2, 1000, seams={"first_sequence": 2**bits - 100})


def soaking(me, count):
    mixed(me, 3000)
    before = resources(me)
    mixed(me, count)
    assert_flat(before, resources(me), 4 * MIB)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("count", [10_000, pytest.param(1_000_000, marks=pytest.mark.long)])
def test_many_operations_leave_resources_flat(run, count):
    run(soaking, 2, count, seams={"first_sequence": 2**32 - 5000})


def many_groups(me, count):
    # PyTorch's flight recorder grows by megabytes until it holds 2,000 calls, on any backend.
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    me.join()

    def make(groups):
        for _ in range(groups):
            group = dist.new_group(pg_options=crossdock.Options(window_size="2MiB"))
            tensor = torch.ones(3, device=me.device)
            dist.all_reduce(tensor, group=group, async_op=True).wait()
            [dist.send, dist.recv][me.rank](tensor, 1 - me.rank, group)
            assert tensor.tolist() == [2, 2, 2]
            dist.destroy_process_group(group)
        dist.barrier()

    make(10)
    before = resources(me)
    make(count)
    assert_flat(before, resources(me), 4 * MIB)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("count", [20, pytest.param(1000, marks=pytest.mark.long)])
def test_many_groups_leave_resources_flat(device, layout, count):
    # A store in a file would keep a copy of every key in each rank.
    store = served_store()
    with Pool() as pool:
        pool.start(many_groups, {"local": "aa", "hosts": "ab"}[layout], device, store.port, count, join=None)
        pool.results(range(2), seconds=3000)
