"""CUDA streams, the caching allocator, and graphs."""

import random

import crossdock
import pytest
import torch
import torch.distributed as dist
from reference import assert_equal, values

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
        pytest.raises(RuntimeError, match="dispatch cannot be captured"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        crossdock.ExpertParallel(2).dispatch(eager[None], ids)


def test_graphs_replay_among_eager_calls(run_cuda):
    run_cuda(replaying, 3)
