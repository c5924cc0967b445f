"""Machines and settings that have kept other libraries from starting."""

import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import crossdock
import pytest
import torch
import torch.distributed as dist
from conftest import NEEDS_GPU
from programs import need_namespaces, output_of, program, script, torchrun
from ranks import Pool
from reference import check_collectives

MIB = 2**20


def on_a_host_of_16_gpus(me):
    cuda = {"is_available": lambda: True, "device_count": lambda: 16, "set_device": mock.Mock()}
    joining = dist.init_process_group

    def join(*arguments, **keywords):
        joining(*arguments, **keywords, store=me.store(), rank=me.rank, world_size=me.size)

    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.dict(os.environ, RANK=str(me.rank), LOCAL_RANK=str(me.rank + 9)),
        mock.patch.object(dist, "init_process_group", join),
    ):
        assert crossdock.init() == torch.device("cuda", me.rank + 9)
        check_collectives(me, 10)
    cuda["set_device"].assert_called_once()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_small_job_waits_for_no_other_gpu(pool, ranks):
    pool.run(on_a_host_of_16_gpus, [""] * ranks, "cpu", join=None)


def again_and_again(me, job):
    for step in range(10):
        me.dawdle()
        me.join()
        check_collectives(me, 1000, step=100 * job + step)
        dist.destroy_process_group()


def test_two_jobs_side_by_side(device):
    def run(job):
        with Pool() as pool:
            pool.run(again_and_again, "aab", device, job, join=None)

    with ThreadPoolExecutor() as threads:
        list(threads.map(run, range(2)))


def short_of_memory(me):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if me.rank == 1 and me.device.type == "cuda":
        hog = torch.empty(torch.cuda.mem_get_info()[0] - 3072 * MIB, dtype=torch.uint8, device=me.device)
    elif me.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (32 * MIB, limits[1]))
    dist.barrier(dist.new_group(pg_options=crossdock.Options(window_size="2MiB")))
    size = {"cuda": 4096, "cpu": 64}[me.device.type] * MIB
    try:
        with pytest.raises(crossdock.Error, match=f"a window of {size} bytes cannot be allocated") as caught:
            crossdock.reserve(dist.new_group(pg_options=crossdock.Options(window_size=size)), me.device)
        check_collectives(me, 1000, group=dist.new_group(pg_options=crossdock.Options(window_size="8MiB")))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        hog = None  # noqa: F841
        torch.cuda.empty_cache()
    return 1 in caught.value.ranks


@pytest.mark.without_mps
def test_a_window_that_one_rank_cannot_allocate(run_on):
    assert all(run_on(short_of_memory, "aaa"))


def losing_writes(me):
    me.join(seams={"loses_peer_writes": me.rank == 1})
    check_collectives(me, 70001)
    return crossdock.stats()["window_bytes"]


@NEEDS_GPU
def test_all_move_to_host_memory_if_one_ranks_writes_are_lost(pool):
    assert pool.run(losing_writes, "aaa", "cuda", join=None) == [16 * MIB] * 3


FIRST_CALLS = """
    import os, sys
    rank = int(os.environ["RANK"])
    if len(sys.argv) > 2:
        os.environ["LOCAL_RANK"] = "0"
        os.environ["CUDA_VISIBLE_DEVICES"] = sys.argv[2 + rank]
    import crossdock, torch, torch.distributed as dist

    device = crossdock.init(sys.argv[1])
    torch.set_default_device(device)
    ranks = [None] * 2
    dist.all_gather_object(ranks, rank)
    assert ranks == [0, 1] and crossdock.stats()["window_bytes"] == 16 << 20
    ep = crossdock.ExpertParallel(2)
    x = torch.arange(4 << 20).view(-1, 1024).float() + rank
    routed = ep.dispatch(x, torch.arange(len(x))[:, None] % 2)
    assert torch.equal(ep.combine(routed.x, routed, weights=None), x)
"""


@NEEDS_GPU
def test_objects_first_with_lazy_loading_and_gpus_named_differently(tmp_path):
    last = torch.cuda.get_device_properties(torch.cuda.device_count() - 1)
    gpus = ["0", f"GPU-{last.uuid}"]
    path = script(tmp_path, FIRST_CALLS)
    output_of(torchrun(2, path, "cuda", *gpus, cwd=tmp_path, CUDA_MODULE_LOADING="LAZY"))


def test_a_tiny_dev_shm_and_a_host_name_that_does_not_resolve(tmp_path):
    need_namespaces()
    # Without a port, newer torchruns look the host's name up themselves.
    launch = "-m torch.distributed.run --master-addr=127.0.0.1 --master-port=29500 --nproc-per-node=2"
    steps = "mount -t tmpfs -o size=1m shm /dev/shm && hostname nowhere.invalid && ip link set lo up"
    steps += f' && "$0" {launch} "$1" cpu'
    command = ["unshare", "--map-root-user", "--mount", "--uts", "--net", "sh", "-c", steps]
    output_of(program(*command, sys.executable, script(tmp_path, FIRST_CALLS), cwd=tmp_path))
