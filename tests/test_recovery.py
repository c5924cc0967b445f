"""Going on after a failure, and ending cleanly without one."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import crossdock
import pytest
import torch
import torch.distributed as dist
from programs import output_of, python, script, torchrun
from ranks import served_store
from reference import Case, check_collectives, check_layer
from test_failures import failure_of
from test_messages import rings

EXAMPLE = Path(__file__).parents[1] / "examples/survive.py"


def shrinking_twice(me, flags):
    pair = dist.new_group([0, 1])
    check_collectives(me, 10)
    for leaver in (1, 0):
        if me.rank == leaver:
            return time.sleep(0.3)
        assert failure_of(dist.all_reduce, torch.ones(1, device=me.device))[1] == [leaver]
        group = dist.shrink_group([leaver], shrink_flags=flags)
        assert group is dist.group.WORLD and group is not pair and dist.get_backend() == "crossdock"
        me.rank, me.size = me.rank - (me.rank > leaver), me.size - 1
        assert (dist.get_rank(), dist.get_world_size()) == (me.rank, me.size)
        check_collectives(me, 30000, step=1)
        check_layer(me, Case((9,), 16, 4, 2))
        rings(me, "batch", [5])
        check_collectives(me, 10, group=dist.new_group())
        ranks = [None] * me.size
        dist.all_gather_object(ranks, me.rank)
        assert ranks == list(range(me.size))
    return me.size


def test_a_failed_group_shrinks_to_its_survivors(run, layout):
    flags = dist.distributed_c10d.SHRINK_ABORT if layout == "hosts" else 0
    assert run(shrinking_twice, 4, flags) == [None, None, 2, 2]


def shrinking_a_subgroup(me):
    group = dist.new_group([1, 2, 3])
    if me.rank in (1, 3):
        group = dist.shrink_group([1], group)
        assert dist.get_process_group_ranks(group) == [1, 3]
        check_collectives(me, 100, step=1, group=group)
    check_collectives(me, 100)


def test_a_shrunken_subgroup_keeps_its_global_ranks(run_on):
    run_on(shrinking_a_subgroup, "aaaa")


@pytest.mark.without_mps
def test_the_example_loses_a_rank_and_no_step(tmp_path, device):
    lines = output_of(python(EXAMPLE, "--device", device, cwd=tmp_path))
    assert "lost rank [2] in step 10" in lines
    assert float(re.search(r"differ from one process's by (\S+)", lines)[1]) < 1e-5


RESTARTS = """
    import os, pathlib, signal, sys, time
    import crossdock, torch, torch.distributed as dist

    rank = int(os.environ["RANK"])
    starts = pathlib.Path(f"starts of {rank}")
    start = len(starts.read_text()) if starts.exists() else 0
    starts.write_text("+" * (start + 1))
    if start == 0 and rank == 1:
        time.sleep(1)
        sys.exit("before it has made the group")
    crossdock.init("cpu")
    tensor = torch.ones(1)
    for group in (None, dist.new_group()):
        dist.all_reduce(tensor, group=group)
    if start == 1:
        os.kill(os.getpid(), signal.SIGKILL) if rank == 0 else dist.barrier()
    sys.stdout.write(f"{start} {tensor.item()}\\n")
"""


def test_torchrun_restarts(tmp_path):
    process = torchrun(2, "--max-restarts=2", script(tmp_path, RESTARTS), cwd=tmp_path)
    assert output_of(process).splitlines() == ["2 4.0"] * 2


def restarted(me):
    """As on nodes whose restart counts differ, in a job that has grown, after a start that never closed."""
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(me.rank)
    try:
        if me.rank == 0:
            with pytest.raises(crossdock.Error, match="rank 1, rank 2 did not make the group") as caught:
                me.join(seconds=0.1)
            assert caught.value.ranks == [1, 2]
            dist.distributed_c10d._world.group_count = 0
            me.store().set("failed", "+")
        me.store().wait(["failed"])
        for me.size in (2, 3, 2, 3):
            if me.rank < me.size:
                me.dawdle()
                me.join()
                check_collectives(me, 10, group=dist.new_group())
                dist.destroy_process_group()
            if me.size == 2:
                me.store().set(f"rank {me.rank} has left", "+")
                me.store().wait(["rank 0 has left"])
            else:
                me.store().delete_key("rank 0 has left") if me.rank == 2 else time.sleep(0.2)
    finally:
        del os.environ["TORCHELASTIC_RESTART_COUNT"]


def test_restarts_never_meet_the_keys_of_earlier_ones(pool):
    store = served_store()
    pool.start(restarted, "aab", "cpu", store.port, join=None)
    pool.results(range(3))


def start_ranks(path, count, *arguments):
    """With no launcher, which would end the others when one fails."""
    store = served_store()
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, path, str(store.port)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return store, [
        subprocess.Popen([*command, str(rank), *arguments], env=env, **pipes) for rank in range(count)
    ]


ENDINGS = """
    import sys, threading, time
    import torch, torch.distributed as dist

    port, rank, device, ending = int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("crossdock", store=store, rank=rank, world_size=3)
    groups = [dist.new_group(), dist.new_group()]
    tensors = [torch.ones(1 << 22, device=device) for _ in groups]
    for tensor, group in zip(tensors, groups):
        dist.all_reduce(tensor, group=group)
    dist.barrier()
    store.set("ready", "+")
    if ending == "failure" and rank == 0:
        time.sleep(0.5)
        raise ValueError("thrown")
    if ending == "failure" and rank == 1:
        threading.Timer(0.3, groups[0].abort).start()
    works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor, group in zip(tensors, groups)]
    if ending == "failure" or rank == 2:
        for work, tensor in zip(works, tensors):
            work.wait()
            print(tensor.unique().item())
"""


@pytest.mark.without_mps
@pytest.mark.parametrize("ending", ["failure", "work in flight"])
def test_all_ranks_exit_and_leave_nothing(tmp_path, device, ending):
    def litter():
        return {*Path("/dev/shm").iterdir(), *re.findall("@crossdock.*", Path("/proc/net/unix").read_text())}

    before = litter()
    store, ranks = start_ranks(script(tmp_path, ENDINGS), 3, device, ending)
    try:
        store.wait(["ready"])
        deadline = time.monotonic() + (5.5 if ending == "failure" else 60)
        outputs = [rank.communicate(timeout=deadline - time.monotonic()) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    if ending == "failure":
        assert [rank.returncode for rank in ranks] == [1, 1, 1]
        assert all("aborted the group" in errors and not printed for printed, errors in outputs[1:])
    else:
        assert [rank.returncode for rank in ranks] == [0, 0, 0], outputs
        assert outputs[2][0].split() == ["9.0", "9.0"]
    assert litter() <= before


class Calling(torch.utils.data.Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        with pytest.raises(RuntimeError, match="forked process"):
            dist.all_reduce(torch.ones(1))
        return index


def loading(me):
    loader = torch.utils.data.DataLoader(Calling(), num_workers=2, multiprocessing_context="fork")
    for _ in range(4):
        for step in loader:
            check_collectives(me, 1000, step=step.item(), async_op=True)


def test_a_forking_data_loader_runs_during_collectives(run):
    run(loading, 2)
