"""Making groups, their settings, and their windows."""

import ctypes
import os
import time
from datetime import timedelta
from pathlib import Path

import crossdock
import pytest
import torch
import torch.distributed as dist
from reference import Case, assert_equal, check_collectives, check_layer, values
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

MIB = 2**20


def identity(me):
    assert dist.get_backend() == dist.group.WORLD.name() == "crossdock"
    assert type(dist.group.WORLD) is dist.ProcessGroup
    # As a script that was written for NCCL may.
    check_collectives(me, 3, group=dist.new_group(pg_options=dist.ProcessGroupNCCL.Options()))


def test_the_group_has_its_name(run_cpu):
    run_cpu(identity, 2)


def bytes_sent():
    stats = crossdock.stats()
    return stats["network_bytes_sent" if os.environ["CROSSDOCK_HOST_ID"] else "peer_bytes_sent"]


def beside_gloo(me):
    me.join("cpu:gloo,cuda:crossdock")
    assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "gloo"
    tensor = torch.ones(3, device=me.device)
    dist.all_reduce(tensor)
    assert tensor.tolist() == [2, 2, 2]
    assert (bytes_sent() > 0) == (me.device.type == "cuda")
    with pytest.raises(ValueError, match="must use the crossdock backend, not gloo"):
        crossdock.stats(dist.new_group(backend="gloo"))


def test_a_mixed_backend_string_does_what_it_says(run):
    run(beside_gloo, 2, join=None)


def splitting(me):
    # Naming a GPU does not touch it, and older PyTorch splits only with one.
    dist.group.WORLD.bound_device_id = torch.device("cuda", me.device.index or 0)
    # Older PyTorch then names a split differently on each rank.
    dist.new_group([0, 2])
    halves = dist.split_group(split_ranks=[[0, 1], [2, 3]])
    assert dist.get_process_group_ranks(halves) == [[0, 1], [2, 3]][me.rank // 2]
    check_collectives(me, 30000, group=halves)
    assert crossdock.stats(halves)["window_bytes"] == 6 * MIB
    check_layer(me, Case((9,), 16, 4, 2), halves)

    three = dist.split_group(split_ranks=[[1, 2, 3]], timeout=timedelta(seconds=1))
    dist.all_reduce(torch.ones(1))
    if me.rank in (1, 2):
        with pytest.raises(crossdock.Error, match=r"rank 3 .*did not join .* within the timeout of 1 s"):
            dist.all_reduce(torch.ones(1), group=three)
    dist.all_reduce(torch.ones(1))


def test_a_split_keeps_the_settings_and_names_global_ranks(run):
    run(splitting, 4, window_size=6 * MIB)


def windows(me):
    assert crossdock.stats() == {
        "window_bytes": 0,
        "peer_bytes_sent": 0,
        "network_bytes_sent": 0,
        "network": None,
    }
    crossdock.reserve(None, me.device)
    assert crossdock.stats()["window_bytes"] == 6 * MIB
    assert (crossdock.stats()["network"] is not None) == me.spans_hosts
    check_collectives(me, 50000)
    sent = bytes_sent()
    crossdock.release()
    assert (crossdock.stats()["window_bytes"], bytes_sent()) == (0, sent)
    check_collectives(me, 50000)
    assert bytes_sent() == 2 * sent > 0


def test_reserve_release_and_stats(run):
    run(windows, 2, window_size=6 * MIB)


def different_windows(me):
    me.join(window_size=f"{2 + 2 * me.rank} MiB")
    with pytest.raises(crossdock.Error, match="windows of 2097152 and 4194304 bytes"):
        crossdock.reserve(None, me.device)


def test_ranks_must_agree_on_the_window(run):
    run(different_windows, 2, join=None)


def again_and_again(me):
    def resources():
        windows = Path("/proc/self/maps").read_text().count("memfd:crossdock")
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), windows

    for step in range(50):
        me.dawdle()
        me.join()
        check_collectives(me, 100, step=step, async_op=True)
        dist.destroy_process_group()
        if step == 1:
            settled = resources()
    # A joined thread's entry can outlive the join.
    time.sleep(0.1)
    assert all(now <= before for now, before in zip(resources(), settled, strict=True))


def test_init_and_destroy_on_one_store_leave_nothing(run):
    run(again_and_again, 3, join=None)


def forked(me):
    check_collectives(me, 10, async_op=True)
    if (child := os.fork()) == 0:
        try:
            dist.all_reduce(torch.ones(1))
        except RuntimeError as error:
            os._exit(0 if "forked" in str(error) else 1)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    check_collectives(me, 10)


def test_a_forked_child_is_refused(run_cpu):
    run_cpu(forked, 2)


def thread_states(me):
    def newest():
        api = ctypes.pythonapi
        api.PyThreadState_Get.restype = ctypes.c_void_p
        return api.PyThreadState_GetID(ctypes.c_void_p(api.PyThreadState_Get()))

    def on_the_worker():
        if me.rank == 1:
            time.sleep(0.1)
        return dist.barrier(async_op=True).get_future().then(lambda _: newest()).wait()

    return {on_the_worker() for _ in range(5)} - {newest()}


def test_the_worker_makes_one_python_thread_state(run_cpu):
    """Making one holds a lock in which a child that is forked meanwhile can hang."""
    assert len(run_cpu(thread_states, 2)[0]) == 1


def idle(me):
    dist.barrier()
    time.sleep(me.rank)
    started = time.process_time()
    dist.barrier()
    return time.process_time() - started


def test_a_long_wait_sleeps(run_cpu):
    assert run_cpu(idle, 2)[0] < 0.5


def profiled(me):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        dist.all_reduce(torch.ones(2, 3, device=me.device))
        dist.all_reduce(torch.ones(5, device=me.device), async_op=True).wait()
        [dist.send, dist.recv][me.rank](torch.ones(7, device=me.device), 1 - me.rank)
    return [(event.name, event.input_shapes) for event in profile.events() if "crossdock:" in event.name]


def test_the_profiler_sees_each_call_with_its_shapes(run):
    reduces = [("crossdock:all_reduce", [[2, 3]]), ("crossdock:all_reduce", [[5]])]
    assert run(profiled, 2) == [[*reduces, (f"crossdock:{name}", [[7]])] for name in ("send", "recv")]


def frameworks(me):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 4, bias=False).to(me.device)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    inputs = [values(me, rank, (5, 8)) for rank in range(me.size)]
    parallel(inputs[me.rank]).sum().backward()
    assert_equal(model.weight.grad, (sum(inputs).sum(0) / me.size).expand(4, 8))

    mesh = init_device_mesh(me.device.type, (2, 2))
    whole = values(me, 0, (6, 8))
    assert_equal(distribute_tensor(whole, mesh, [Shard(1), Replicate()]).sum(1).full_tensor(), whole.sum(1))


def test_ddp_and_dtensor(run):
    run(frameworks, 4)


@pytest.mark.parametrize("text", ["8MiB", " 8 mib ", "8M", "8192kb", "8388608", "8.5MB"])
def test_window_sizes_as_people_write_them(monkeypatch, text):
    monkeypatch.setenv("CROSSDOCK_WINDOW_SIZE", text)
    assert crossdock.Options()._settings().window_bytes == 8 * MIB


def test_options_win_over_variables(monkeypatch):
    monkeypatch.setenv("CROSSDOCK_NUM_SMS", " 12")
    monkeypatch.setenv("CROSSDOCK_PEER_ACCESS", "0")
    monkeypatch.setenv("CROSSDOCK_ON_ERROR", "Raise")
    settings = crossdock.Options()._settings()
    assert (settings.num_sms, settings.peer_access) == (12, False)
    settings = crossdock.Options(num_sms=3, peer_access="AUTO")._settings()
    assert (settings.num_sms, settings.peer_access) == (3, True)


def test_names_keep_their_case(monkeypatch):
    monkeypatch.setenv("CROSSDOCK_HOST_ID", " Auto ")
    monkeypatch.setenv("CROSSDOCK_IFNAME", "enP2s1\n")
    settings = crossdock.Options()._settings()
    assert (settings.host_id, settings.ifname) == ("Auto", "enP2s1")


@pytest.mark.parametrize(
    ("name", "value"),
    [("window_size", value) for value in ("64", "5GiB", "-8M", "nan", "8 bushels")]
    + [("num_sms", "0"), ("num_sms", "1.5"), ("peer_access", "maybe"), ("on_error", "ignore")]
    + [("network", "efa"), ("traffic_class", "256"), ("service_level", "-1"), ("pkey_index", "x")],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    with pytest.raises(ValueError, match=f"Options.{name} must be .*, not '{value}'"):
        crossdock.Options(**{name: value})._settings()
    monkeypatch.setenv(f"CROSSDOCK_{name.upper()}", value)
    with pytest.raises(ValueError, match=f"CROSSDOCK_{name.upper()} must be"):
        crossdock.Options()._settings()
