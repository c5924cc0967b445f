"""send, recv and their batches."""

import threading
import time
from datetime import timedelta
from functools import partial

import crossdock
import pytest
import torch
import torch.distributed as dist
from programs import output_of, script, torchrun
from reference import assert_equal, values
from test_failures import failure_of

# Empty, as packets, in a few slots, and round every lane several times.
SIZES = [0, 1, 1001, 16_384, 70_001, 3_000_003]


def wait_for(works):
    for work in works:
        work.wait()


def start(operations, batched):
    """Each is (isend or irecv, tensor, peer)."""
    if batched:
        return dist.batch_isend_irecv([dist.P2POp(*operation) for operation in operations])
    return [call(tensor, peer) for call, tensor, peer in operations]


def rings(me, how, sizes=SIZES):
    after, before = (me.rank + 1) % me.size, (me.rank - 1) % me.size
    for step, elements in enumerate([*reversed(sizes), *sizes]):
        sent = values(me, me.rank, elements, step=step)
        received = torch.empty_like(sent)
        operations = [(dist.isend, sent, after), (dist.irecv, received, before)]
        me.dawdle()
        # Peers need not batch alike.
        batched = how == "batch" or (how == "mixed" and me.rank == step % me.size)
        wait_for(start(operations[:: -1 if how == "recv first" else 1], batched))
        assert_equal(received, values(me, before, elements, step=step))


def exchanging(me, how):
    sent = torch.arange(1 << 26, dtype=torch.int32, device=me.device)
    expected, received = sent + (1 - me.rank), torch.empty_like(sent)
    operations = [(dist.isend, sent.add_(me.rank), 1 - me.rank), (dist.irecv, received, 1 - me.rank)]
    wait_for(start(operations[:: -1 if how == "recv first" else 1], batched=False))
    assert torch.equal(received, expected)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("how", ["send first", "recv first", "batch", "mixed"])
def test_rings_do_not_deadlock(run, ranks, how):
    run(rings, ranks, how)


@pytest.mark.parametrize("how", ["send first", "recv first"])
def test_both_ranks_exchange_256_mib_unbatched(run, how):
    run(exchanging, 2, how)


def test_rings_with_each_setting(run, options):
    run(rings, 2, "mixed", **options)


def all_pairs(me, batched):
    for step, (count, elements) in enumerate([(1, 5), (2, 1_100_000), (40, 33), (1, 5)]):
        cases = [
            (peer, 100 * step + i)
            for peer in range(me.size)
            if batched or peer != me.rank
            for i in range(count)
        ]
        sent = [values(me, 10 * me.rank + peer, elements, step=i) for peer, i in cases]
        received = [torch.empty_like(tensor) for tensor in sent]
        recvs = [(dist.irecv, tensor, peer) for tensor, (peer, _) in zip(received, cases, strict=True)]
        sends = [(dist.isend, tensor, peer) for tensor, (peer, _) in zip(sent, cases, strict=True)]
        wait_for(start(recvs + sends, batched))
        for tensor, (peer, i) in zip(received, cases, strict=True):
            assert_equal(tensor, values(me, 10 * peer + me.rank, elements, step=i))


@pytest.mark.parametrize("batched", [pytest.param(False, marks=pytest.mark.without_mps), True])
def test_every_pair_at_once(run, batched):
    run(all_pairs, 4 if batched else 3, batched)


def alone_with_a_peer(me):
    """Rank 0 takes no part, and rank 2 waits for the store until rank 1's call has returned."""
    store = dist.FileStore(me.store_path + "-turns", -1)
    tensor = values(me, 1, 2_000_000)
    if me.rank == 1:
        work = dist.isend(tensor, 2)
        store.set("sent", "+")
        work.wait()
    elif me.rank == 2:
        store.wait(["sent"])
        received = torch.empty_like(tensor)
        assert dist.recv(received, 1) == 1
        assert_equal(received, tensor)
    return crossdock.stats()


def test_set_up_needs_neither_the_group_nor_the_peer(run, layout):
    idle, sender, _ = run(alone_with_a_peer, 3)
    assert idle["window_bytes"] == 0
    assert 0 < sender["window_bytes"] <= 8 << 20
    assert layout == "hosts" or sender["peer_bytes_sent"] == 8_000_000


def awkward(me):
    def views(step):
        block = values(me, 0, (6, 1001), step=step)
        return [
            block.t(),
            block[:, ::3],
            block.to(torch.int8).flatten()[1:],
            block[2, 3],
            block > 0,
            block.to(torch.float8_e5m2),
            torch.complex(block, -block),
        ]

    for sent, received in zip(views(0), views(1), strict=True):
        if me.rank == 0:
            dist.send(sent, 1)
        else:
            dist.recv(received, 0)
            assert_equal(received.to(torch.complex64), sent.to(torch.complex64))
    objects = [{"loss": 0.5}, "x" * 300_000]
    if me.rank == 0:
        dist.send_object_list(objects, 1)
    else:
        arrived = [None, None]
        assert dist.recv_object_list(arrived, 0) == 0
        assert arrived == objects


def test_any_tensor_or_object(run):
    run(awkward, 2)


def among_collectives(me):
    """A recv that is posted early holds up neither collectives nor a barrier."""
    sent = values(me, 0, 1_500_000)
    received, total = torch.empty_like(sent), torch.ones(5, device=me.device)
    work = dist.irecv(received, 0) if me.rank == 1 else None
    dist.all_reduce(total)
    dist.barrier()
    if me.rank == 0:
        # Its Work is dropped, and its tensor too.
        dist.isend(sent.clone(), 1)
    else:
        work.wait()
        assert_equal(received, sent)
    dist.barrier()
    assert total.tolist() == [2] * 5
    crossdock.release()
    assert crossdock.stats()["window_bytes"] == 0
    rings(me, "batch")


def test_messages_are_outside_the_order_of_collectives(run):
    run(among_collectives, 2)


def across_a_release(me):
    tensors = [torch.full((3,), float(step * (1 - me.rank)), device=me.device) for step in (1, 2, 3)]
    for tensor in tensors[: 2 - me.rank]:
        [dist.send, dist.recv][me.rank](tensor, 1 - me.rank)
    crossdock.release()
    for tensor in tensors[2 - me.rank :]:
        [dist.send, dist.recv][me.rank](tensor, 1 - me.rank)
    assert [tensor[0].item() for tensor in tensors] == [1, 2, 3]


def test_a_release_loses_no_message(run):
    run(across_a_release, 2)


def with_futures(me):
    first, second, reply = (torch.full((3,), float(me.rank), device=me.device) for _ in range(3))
    if me.rank == 1:
        dist.send(first, 0)
        dist.recv(reply, 0)
        return dist.send(second, 0)
    works = [dist.irecv(tensor, 1) for tensor in (first, second)]
    works[0].get_future().wait()
    dist.send(reply, 1)
    works[1].get_future().wait()
    assert [first.tolist(), second.tolist()] == [[1] * 3] * 2
    return None


def test_a_future_waits_for_its_own_message(run):
    run(with_futures, 2)


def waiting_in_callbacks(me, drives):
    tensors = [torch.full((3,), float(me.rank)) for _ in range(3)]
    if me.rank == 1:
        for tag, tensor in enumerate(tensors):
            me.store().wait([f"ready for {tag}"])
            dist.send(tensor, 0, tag=tag)
        return
    works = [dist.irecv(tensor, 1, tag=tag) for tag, tensor in enumerate(tensors)]

    def await_next(tag, _):
        works[tag].wait()
        me.store().set(f"ready for {tag + 1}", "+")
        return works[tag + 1].get_future().wait()[0].tolist()

    chained = [works[tag].get_future().then(partial(await_next, tag)) for tag in range(2)]
    me.store().set("ready for 0", "+")
    if drives:
        works[0].wait()
    assert torch.futures.wait_all(chained) == [[1] * 3] * 2


@pytest.mark.parametrize("drives", [False, True], ids=["on our thread", "on the caller's"])
def test_a_callback_may_wait_for_its_own_work_and_another_message(run_cpu, drives):
    run_cpu(waiting_in_callbacks, 2, drives)


def from_threads(me):
    groups = [dist.new_group(timeout=timedelta(seconds=20)) for _ in range(3)]
    sent = [values(me, me.rank, 400_000, step=step) for step in range(3)]
    received = [torch.empty_like(tensor) for tensor in sent]
    devices = torch.get_device_module(me.device)
    streams = [devices.Stream() for _ in groups]
    devices.synchronize()

    def exchange(i):
        pairs = [(dist.irecv, received[i]), (dist.isend, sent[i])]
        # A stream that they shared would order them, and differently on each rank.
        with devices.stream(streams[i]):
            for _ in range(5):
                wait_for(
                    dist.batch_isend_irecv([dist.P2POp(*pair, 1 - me.rank, groups[i]) for pair in pairs])
                )
            crossdock.check(groups[i])

    threads = [threading.Thread(target=exchange, args=(i,)) for i in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for step, tensor in enumerate(received):
        assert_equal(tensor, values(me, 1 - me.rank, 400_000, step=step))


@pytest.mark.without_mps
def test_groups_exchange_from_several_threads(run):
    run(from_threads, 2)


def coalesced(me):
    tensors = [values(me, me.rank, size, step=size) for size in (3, 300_000)]
    with dist._coalescing_manager(device=me.device, async_ops=True) as batch:
        for tensor in tensors:
            dist.all_reduce(tensor)
    batch.wait()
    for tensor in tensors:
        assert_equal(tensor, sum(values(me, rank, len(tensor), step=len(tensor)) for rank in range(me.size)))
    works = start([(dist.isend, tensors[0], 1 - me.rank), (dist.irecv, tensors[1][:3], 1 - me.rank)], True)
    wait_for(works)
    return len(works)


def test_a_batch_has_the_works_that_gloo_or_nccl_gives(run, device):
    assert run(coalesced, 2) == [2 if device == "cpu" else 1] * 2


def tags_out_of_order(me):
    tensors = {tag: values(me, 0, size, step=tag + 1) for tag, size in [(1, 2_000_000), (2, 7), (-1, 7)]}
    if me.rank == 0:
        wait_for([dist.isend(tensor, 1, tag=tag) for tag, tensor in tensors.items()])
        return
    for tag, tensor in reversed(tensors.items()):
        received = torch.empty_like(tensor)
        dist.recv(received, 0, tag=tag)
        assert_equal(received, tensor)


def test_the_cpu_matches_by_tag(run_cpu):
    run_cpu(tags_out_of_order, 2)


def from_anyone(me):
    if me.rank > 0:
        for step in range(3):
            dist.send(values(me, me.rank, 100_000, step=step), 0, tag=5)
        return
    seen = dict.fromkeys(range(1, me.size), 0)
    for _ in range(3 * len(seen)):
        received = torch.empty(100_000)
        sender = dist.recv(received, tag=5)
        assert_equal(received, values(me, sender, 100_000, step=seen[sender]))
        seen[sender] += 1
    assert set(seen.values()) == {3}


def test_the_cpu_receives_from_any_source(run_cpu):
    run_cpu(from_anyone, 4)


def blocking_ring(me):
    before = (me.rank - 1) % me.size
    received = torch.empty(3_000_000)
    dist.send(values(me, me.rank, len(received)), (me.rank + 1) % me.size)
    dist.recv(received, before)
    assert_equal(received, values(me, before, len(received)))


def test_on_the_cpu_all_may_send_before_any_receives(run_cpu):
    run_cpu(blocking_ring, 3)


def posted_early(me):
    tensor = torch.full((3,), float(me.rank))
    if me.rank == 0:
        time.sleep(1.5)
        return dist.send(tensor, 1)
    work = dist.irecv(tensor, 0)
    with pytest.raises(crossdock.Error, match="still running"):
        work.wait(timedelta(seconds=0.05))
    while not work.is_completed():
        time.sleep(0.01)
    assert work.get_future().wait()[0].tolist() == [0] * 3
    # One that is never due does not hold up the end.
    dist.irecv(tensor, 0)
    return None


def test_on_the_cpu_the_timeout_starts_with_the_wait(pool):
    pool.run(posted_early, ["", ""], "cpu", join={"seconds": 1})


def disagreeing(me, what):
    tensor = torch.ones(8, device=me.device)
    if me.rank == 0:
        try:
            dist.send(tensor, 1, tag=1)
        except crossdock.Error as error:
            # The news may be back before the send has returned.
            assert "ranks disagree on a message" in str(error)
            assert error.ranks == [0, 1]
        return None
    wrong = {"size": tensor[:7], "dtype": tensor.int(), "tag": tensor}[what]
    failure = failure_of(dist.recv, wrong, 0, None, 2 if what == "tag" else 1)
    assert what == "dtype" or me.device.type == "cpu" or wrong.isnan().all()
    return failure


@pytest.mark.parametrize(
    ("what", "recv"),
    [("size", "float32, 28 bytes, tag 1"), ("dtype", "int32, 32 bytes, tag 1"), ("tag", "tag 2")],
)
def test_a_recv_that_disagrees_sees_both_sides(run, device, what, recv):
    if (what, device) == ("tag", "cpu"):
        pytest.skip("the CPU matches by tag")
    message, ranks = run(disagreeing, 2, what)[1]
    assert ranks == [0, 1]
    assert recv in message
    assert "send(float32, 32 bytes, tag 1)" in message


def without_an_answer(me, call, how):
    if how != "never came":
        rings(me, "batch")
    dist.barrier()
    if me.rank == 0:
        return time.sleep(0 if how == "left" else 1.5)
    dist.group.WORLD._get_backend(me.device).set_timeout(timedelta(seconds=60 if how == "left" else 0.5))
    return failure_of(call, torch.ones(3_000_000, device=me.device), 0)


@pytest.mark.parametrize("call", [dist.send, dist.recv])
@pytest.mark.parametrize(
    ("how", "words"),
    [("never came", "did not answer"), ("late", "did not answer"), ("left", "left the group")],
)
def test_the_missing_peer_is_named(run, call, how, words):
    message, ranks = run(without_an_answer, 2, call, how)[1]
    assert ranks == [0]
    assert words in message
    assert f"{call.__name__}(float32, 12000000 bytes, tag 0)" in message


def bad_arguments(me):
    tensor = torch.ones(3, device=me.device)
    with pytest.raises(ValueError, match="destination must be one of the group's 2 ranks, not 2"):
        dist.group.WORLD.send([tensor], 2, 0)
    with pytest.raises(ValueError, match="source must be one of the group's 2 ranks, not -1"):
        dist.group.WORLD.recv([tensor], -1, 0)
    with pytest.raises((TypeError, NotImplementedError), match=r"[Ss]parse"):
        dist.isend(tensor.to_sparse(), 1 - me.rank)
    if me.device.type == "cuda":
        with pytest.raises(ValueError, match="only CPU tensors"):
            dist.irecv(tensor)
        with pytest.raises(ValueError, match="same batch"):
            dist.isend(tensor, me.rank)
    rings(me, "batch")


def test_bad_arguments_leave_the_group_usable(run):
    run(bad_arguments, 2)


def replaying(me):
    peer = 1 - me.rank
    pairs = [[torch.zeros(elements, device=me.device) for _ in range(2)] for elements in (5, 2_000_000)]

    def exchange(sent, received):
        wait_for(start([(dist.irecv, received, peer), (dist.isend, sent, peer)], batched=len(sent) > 5))

    with pytest.raises(RuntimeError, match="an eager one"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        exchange(*pairs[0])
    exchange(*pairs[1])
    graphs = [torch.cuda.CUDAGraph() for _ in pairs]
    for graph, pair in zip(graphs, pairs, strict=True):
        with torch.cuda.graph(graph):
            exchange(*pair)
    for step in range(24):
        sent, received = pairs[step % 2]
        sent.copy_(values(me, me.rank, len(sent), step=step))
        me.dawdle()
        graphs[step % 2].replay() if (step + me.rank) % 3 else exchange(sent, received)
        assert_equal(received, values(me, peer, len(sent), step=step))


def test_graphs_replay_among_eager_messages(run_cuda):
    run_cuda(replaying, 2)


@pytest.mark.parametrize("variable", ["CUDA_LAUNCH_BLOCKING", "CUDA_DEVICE_MAX_CONNECTIONS"])
def test_a_whole_program_that_just_ends(tmp_path, device, variable):
    """Rank 0 holds the store, and does not wait to be heard."""
    if (device, variable) == ("cpu", "CUDA_DEVICE_MAX_CONNECTIONS"):
        pytest.skip("the same as the other")
    source = f"""
        import time, torch, torch.distributed as dist, crossdock
        device = crossdock.init("{device}")
        rank = dist.get_rank()
        mine, theirs = (torch.full((1 << 26,), float(rank), device=device) for _ in range(2))
        for _ in range(3):
            batch = [dist.P2POp(dist.irecv, theirs, 1 - rank), dist.P2POp(dist.isend, mine, 1 - rank)]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
        assert (theirs == 1 - rank).all()
        if rank == 0:
            dist.isend(mine[:9] + 4, 1)
        else:
            time.sleep(0.5)
            dist.recv(theirs[:9], 0)
            print(theirs.sum().item())
    """
    assert output_of(torchrun(2, script(tmp_path, source), cwd=tmp_path, **{variable: "1"})) == "36.0\n"
