"""CUDA streams, the caching allocator, and graphs."""

import itertools
import os
import random
import time
from datetime import timedelta

import crossdock
import pytest
import torch
import torch.distributed as dist
from conftest import NEEDS_GPU
from ranks import Pool
from reference import Case, assert_equal, check_collectives, check_layer, values
from test_messages import rings

MILLISECOND = 2_000_000  # in GPU cycles


def total(me, elements, step):
    return sum(values(me, rank, elements, step=step) for rank in range(me.size))


def on_many_streams(me):
    streams = [torch.cuda.Stream() for _ in range(3)]
    choose = random.Random(me.rank)
    tensors = []
    for step in range(30):
        with torch.cuda.stream(choose.choice(streams)):
            tensors.append(values(me, me.rank, [7, 200_000][step % 2], step=step))
            torch.cuda._sleep(choose.randrange(MILLISECOND))
            dist.all_reduce(tensors[-1])
    torch.cuda.synchronize()
    for step, tensor in enumerate(tensors):
        assert_equal(tensor, total(me, len(tensor), step))


def test_calls_on_different_streams_keep_their_order(run_cuda):
    run_cuda(on_many_streams, 3)


def reusing_memory(me, waits):
    crossdock.reserve()
    torch.full((1,), 7.0, device=me.device)
    for _ in range(5):
        tensor = torch.ones(100_000, device=me.device)
        other = torch.cuda.Stream()
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            torch.cuda._sleep(20 * MILLISECOND)
            work = dist.all_reduce(tensor, async_op=True)
            if waits:
                work.wait()
            del work, tensor
        fresh = torch.full((100_000,), 7.0, device=me.device)
        torch.cuda.synchronize()
        assert (fresh == 7).all()


@pytest.mark.parametrize("waits", [False, True])
def test_a_dropped_tensor_is_not_reused_early(run_cuda, waits):
    run_cuda(reusing_memory, 2, waits)


def plan_on_another_stream(me):
    ep = crossdock.ExpertParallel(4)
    x = values(me, me.rank, (500, 64))
    ids = torch.arange(500, device=me.device)[:, None] % 4
    other = torch.cuda.Stream()
    for _ in range(3):
        routed = ep.dispatch(x, ids)
        y = routed.x
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            torch.cuda._sleep(20 * MILLISECOND)
            out = ep.combine(y, routed, weights=None)
        del routed
        litter = [torch.zeros(500, 4, device=me.device) for _ in range(50)]
        torch.cuda.synchronize()
        assert_equal(out, x)
        del litter


def test_a_dropped_plan_is_not_reused_early(run_cuda):
    run_cuda(plan_on_another_stream, 2)


def replaying(me):
    with pytest.raises(RuntimeError, match=r"crossdock\.reserve"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        dist.all_reduce(torch.ones(1, device=me.device))
    crossdock.reserve()

    graphs = []
    for elements, async_op in [(5, False), (20_000, True), (900_000, False)]:
        tensor, graph = torch.empty(elements, device=me.device), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            if work := dist.all_reduce(tensor, async_op=async_op):
                work.wait()
        graphs.append((graph.replay, tensor))
    eager = torch.empty(3000, device=me.device)
    graphs.append((lambda: dist.all_reduce(eager), eager))

    choose = random.Random(0)
    for step in range(60):
        call, tensor = choose.choice(graphs)
        tensor.copy_(values(me, me.rank, len(tensor), step=step))
        me.dawdle()
        call()
        assert_equal(tensor, total(me, len(tensor), step))

    ids = torch.zeros(1, 1, dtype=torch.long, device=me.device)
    with (
        pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph without capacity="),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        crossdock.ExpertParallel(2).dispatch(eager[None], ids)


def test_graphs_replay_among_eager_calls(run_cuda):
    run_cuda(replaying, 3)


def destroying_under_a_graph(me):
    group = dist.new_group()
    crossdock.reserve(group)
    tensor, graph = torch.ones(5, device=me.device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor, group=group)
    graph.replay()
    dist.destroy_process_group(group)
    assert tensor.tolist() == [me.size] * 5


def test_destroy_returns_while_a_graph_lives(run_cuda):
    run_cuda(destroying_under_a_graph, 2)


def with_hidden_syncs(me, peer):
    tensor = values(me, me.rank, 300_000)
    crossdock.reserve()
    if me.rank == 1:
        time.sleep(2)
        if peer == "absent":
            return None
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=1 if peer == "absent" else 60)
    work = dist.group.WORLD.allreduce([tensor], options)
    # Kernels that nothing else here has loaded.
    {"late": torch.special.bessel_j0, "absent": torch.digamma}[peer](torch.ones(3, device=me.device))
    torch.empty(1 << 26, device=me.device)
    torch.cuda.empty_cache()
    if peer == "absent":
        with pytest.raises(crossdock.Error, match="did not start") as caught:
            crossdock.check()
        return caught.value.ranks
    work.wait()
    return assert_equal(tensor, total(me, len(tensor), 0))


@pytest.mark.parametrize(("peer", "blamed"), [("late", None), ("absent", [1])])
def test_hidden_syncs_neither_hang_nor_hide_the_deadline(run_cuda, peer, blamed):
    assert run_cuda(with_hidden_syncs, 2, peer)[0] == blamed


def deterministic(me):
    ep = crossdock.ExpertParallel(4)
    ids = torch.arange(300, device=me.device)[:, None] % 4
    torch.use_deterministic_algorithms(True)
    try:
        for step in range(200):
            x = values(me, me.rank, (300, 64), step=step)
            torch.cuda._sleep(MILLISECOND // 2)
            gathered = torch.empty(me.size * 300, 64, device=me.device)
            dist.all_gather_into_tensor(gathered, x, async_op=True).wait()
            torch.cuda._sleep(MILLISECOND // 2)
            routed = ep.dispatch(x, ids)
            assert_equal(ep.combine(routed.x, routed, weights=None), x)
            assert_equal(
                gathered, torch.cat([values(me, rank, (300, 64), step=step) for rank in range(me.size)])
            )
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_nan_fills_of_deterministic_mode_come_first(run_cuda):
    run_cuda(deterministic, 2)


def expandable(me, ranks):
    torch.cuda.memory._set_allocator_settings(f"expandable_segments:{me.rank in ranks}")
    try:
        torch.cuda.empty_cache()
        check_collectives(me, 3_000_000, async_op=True)
        check_layer(me, Case((3000,), 1024, 8, 2))
    finally:
        torch.cuda.memory._set_allocator_settings("expandable_segments:False")


@pytest.mark.parametrize("ranks", [[1], [0, 1]])
def test_expandable_segments(run_cuda, ranks):
    run_cuda(expandable, 2, ranks)


def many_rounds(me):
    ep = crossdock.ExpertParallel(8)
    for step in range(2000):
        case = Case((1 + step % 257, 5), 1024, 8, 3, torch.bfloat16, step=step)
        x, ids = case.per_token(me, me.rank, case.hidden, 0), case.ids(me, me.rank)
        routed = ep.dispatch(x, ids, ids.float())
        assert_equal(ep.combine(routed.x, routed, weights=routed.weights), x * ids.sum(1, keepdim=True).to(x))


def test_2000_rounds_of_dispatch_and_combine_are_exact(run_cuda):
    run_cuda(many_rounds, 3)


def starting_with(me, variable):
    """CUDA reads it when it starts."""
    assert not torch.cuda.is_initialized()
    os.environ[variable] = "1"
    me.device = torch.device("cuda", me.rank % torch.cuda.device_count())
    torch.cuda.set_device(me.device)
    me.join()
    check_collectives(me, 70_001)
    check_collectives(me, 5, async_op=True)
    rings(me, "batch")
    for capacity, async_op in itertools.product([None, "ample"], [False, True]):
        check_layer(me, Case((37, 0, 130), 1000, 10, 3, capacity=capacity, async_op=async_op))


@NEEDS_GPU
@pytest.mark.parametrize("hosts", ["aaa", "aba"])
@pytest.mark.parametrize("variable", ["CUDA_LAUNCH_BLOCKING", "CUDA_DEVICE_MAX_CONNECTIONS"])
def test_launches_that_block_or_share_a_queue(hosts, variable):
    with Pool() as pool:
        pool.run(starting_with, list(hosts), "cpu", variable, join=None)
