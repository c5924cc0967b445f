"""Every wait ends, and says why."""

import contextlib
import threading
import time
from datetime import timedelta

import crossdock
import pytest
import torch
import torch.distributed as dist
from programs import script, torchrun
from reference import Case, Layer, assert_equal, check_collectives, values


def failure_of(call, *arguments):
    with pytest.raises(crossdock.Error) as caught:
        call(*arguments)
        crossdock.check()
    assert isinstance(caught.value, dist.DistBackendError)
    with pytest.raises(crossdock.Error) as later:
        dist.barrier()
    assert str(later.value) == str(caught.value)
    return str(caught.value), caught.value.ranks


def with_a_missing_rank(me, elements, how):
    crossdock.reserve(None, me.device)
    tensor = torch.ones(elements, device=me.device)
    if me.rank == 2:
        time.sleep(2 if how == "late" else 0.3)
        if how == "aborts":
            threading.Thread(target=dist.group.WORLD.abort).start()
            time.sleep(0.3)
        return None
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=0.5 if how == "late" else 60)
    options.asyncOp = False
    failure = failure_of(dist.group.WORLD.allreduce, [tensor], options)
    if me.device.type == "cuda":
        assert tensor.isnan().all()
        assert (torch.eye(4, device=me.device) @ torch.eye(4, device=me.device)).trace() == 4
    return failure


@pytest.mark.parametrize("elements", [4, 500_000])
@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("late", "did not start operation 0, all_reduce(float32"),
        ("leaves", "left the group"),
        ("aborts", "aborted"),
    ],
)
def test_the_missing_rank_is_named(run, elements, how, words):
    for message, ranks in run(with_a_missing_rank, 3, elements, how)[:2]:
        assert ranks == [2]
        assert words in message


def five_seconds_late(me):
    for seconds in (30, 2):
        group = dist.new_group(timeout=timedelta(seconds=seconds))
        crossdock.reserve(group, me.device)
        tensor = values(me, me.rank, 1000)
        time.sleep(5 * (me.rank == 1))
        with contextlib.suppress(crossdock.Error):
            dist.all_reduce(tensor, group=group)
        if seconds == 30:
            assert_equal(tensor, sum(values(me, rank, 1000) for rank in range(me.size)))
    with pytest.raises(crossdock.Error) as caught:
        crossdock.check(group)
    eye = torch.eye(4, device=me.device)
    return caught.value.ranks, (eye @ eye).trace().item()


def test_lateness_fails_only_past_the_deadline(run_on):
    assert run_on(five_seconds_late, "aab") == [([1], 4)] * 3


def monitored(me):
    dist.group.WORLD.monitored_barrier(timedelta(seconds=60))
    if me.rank >= 2:
        return time.sleep(1.5)
    with pytest.raises(crossdock.Error, match="Ranks 2, 3 failed to pass monitoredBarrier") as caught:
        dist.group.WORLD.monitored_barrier(timedelta(seconds=0.5))
    return caught.value.ranks


def test_a_monitored_barrier_names_all_who_miss_it(pool):
    assert pool.run(monitored, [""] * 4, "cpu")[:2] == [[2, 3]] * 2


def absent_from_the_start(me):
    group = dist.new_group([1, 2], timeout=timedelta(seconds=0.5))
    if me.rank == 1:
        with pytest.raises(
            crossdock.Error,
            match=r"rank 2 \(host .*\) did not join .* all_reduce, within the timeout of 0.5 s",
        ) as caught:
            dist.all_reduce(torch.ones(1, device=me.device), group=group)
        assert caught.value.ranks == [2]
    check_collectives(me, 3)


def test_a_rank_that_misses_the_first_operation_is_named(run):
    run(absent_from_the_start, 3)


def disagreeing(me, what):
    def ones(length, dtype=torch.float32):
        return torch.ones(length, dtype=dtype, device=me.device)

    crossdock.reserve(None, me.device)
    odd = me.rank == 1
    if what == "routing":
        routed = [Layer(me, Case((9,), 8, 4, 2)).dispatch() for _ in range(2)][odd].routed
        return failure_of(lambda: crossdock.ExpertParallel(4).combine(routed.x, routed, weights=None))
    if what == "backward":
        layer = Layer(me, Case((9,), 8, 4, 2)).dispatch().combine()
        return failure_of(lambda: dist.all_reduce(ones(8)) if odd else layer.out.sum().backward())

    def dispatch(placement=None, **options):
        ep = crossdock.ExpertParallel(4, placement=placement)
        return ep.dispatch(ones((2, 8)), ones((2, 1), torch.long), **options)

    calls = {
        "size": lambda: dist.all_reduce(ones(409_598 if odd else 409_600)),
        "dtype": lambda: dist.all_reduce(ones(8, torch.int32 if odd else torch.float32)),
        "op": lambda: dist.all_reduce(ones(8), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM),
        "root": lambda: dist.broadcast(ones(8), me.rank),
        "collective": lambda: dist.broadcast(ones(90000), 0) if odd else dist.all_reduce(ones(90000)),
        "splits": lambda: dist.all_to_all_single(ones(6), ones(4), [2, 4] if not odd else [4, 2], [2, 2]),
        "capacity": lambda: dispatch(capacity=9 if odd else None),
        "placement": lambda: dispatch([odd, 0, 1, 1]),
        "experts": lambda: crossdock.ExpertParallel(4 + odd).dispatch(ones((2, 8)), ones((2, 1), torch.long)),
    }
    return failure_of(calls[what])


@pytest.mark.parametrize(
    ("what", "sides"),
    [
        ("size", ["409598 elements", "409600 elements"]),
        ("dtype", ["int32", "float32"]),
        ("op", ["max", "sum"]),
        ("root", ["root 0", "root 1"]),
        ("collective", ["broadcast", "all_reduce"]),
        ("splits", ["expects 16 bytes", "sends 8"]),
        ("experts", ["4 experts", "5 experts"]),
        ("routing", ["routing 0", "routing 1"]),
        ("capacity", ["with capacity", "of 4 experts)"]),
        ("placement", ["layout that hashes to"]),
        ("backward", ["combine_backward", "all_reduce"]),
    ],
)
def test_ranks_that_disagree_see_both_sides(run, what, sides):
    for message, ranks in run(disagreeing, 2, what):
        assert ranks == [0, 1]
        assert all(side in message for side in sides)


def failing_async(me):
    work = dist.all_reduce(torch.ones(1 + me.rank), async_op=True)
    with pytest.raises(crossdock.Error, match="disagree"):
        work.wait()
    with pytest.raises(RuntimeError, match="disagree"):
        work.get_future().wait()


def test_a_work_carries_its_failure(run_cpu):
    run_cpu(failing_async, 2)


def awaiting_a_later_future(me):
    dist.barrier()
    if me.rank == 1:
        me.store().wait(["chained"])
    first = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    # Or both deadlines fall together, and rank 1 may be first to blame rank 0, for being late.
    time.sleep(me.rank)
    second = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    chained = first.then(lambda _: second.wait()) if me.rank == 0 else second
    me.store().set("chained", "+")
    with pytest.raises(RuntimeError, match=r"on rank 0 .*callback has held up later operations"):
        chained.wait()


def test_a_callback_that_holds_up_what_it_waits_for_fails_the_group(run_cpu):
    run_cpu(awaiting_a_later_future, 2, seconds=2)


@pytest.mark.without_mps
@pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a GPU")
def test_by_default_no_cuda_work_follows_a_failure(tmp_path):
    source = """
        import os, torch, crossdock
        device = crossdock.init()
        tensor = torch.ones(1 + int(os.environ["RANK"]), device=device)
        torch.distributed.all_reduce(tensor)
        print("consumed", tensor.sum().item())
    """
    process = torchrun(2, script(tmp_path, source), cwd=tmp_path)
    assert process.returncode != 0
    assert "ranks disagree on operation 0" in process.stderr
    assert "consumed" not in process.stdout
