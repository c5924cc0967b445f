"""Ranks that are killed, stopped or cut off, and who gets the blame."""

import copy
import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import crossdock
import pytest
import torch
import torch.distributed as dist
from programs import on_two_hosts, output_of, python, script
from ranks import Pool, served_store
from reference import Case, check_collectives, check_layer
from test_messages import rings

pytestmark = pytest.mark.without_mps
KILL, STOP = signal.SIGKILL, signal.SIGSTOP
DEADLINE = 2


def fall(me, how):
    me.store().set("fell", str(time.monotonic()))
    os.kill(os.getpid(), how)


def blame(me, call):
    """Whom the call's failure names, how long after the fall, and in what words."""
    with pytest.raises(crossdock.Error) as caught:
        call()
    return caught.value.ranks, time.monotonic() - float(me.store().get("fell")), str(caught.value)


def survivors_of(function, hosts, device, victim, how, *arguments, slowness=1):
    """Each must name the victim: at once if it is dead, and else at the deadline."""
    store, deadline = served_store(), slowness * DEADLINE
    with Pool() as pool:
        options = {"seconds": 60 if how == KILL else deadline, "window_size": "2MiB"}
        pool.start(function, list(hosts), device, store.port, victim, how, options, *arguments, join=None)
        results = pool.results([rank for rank in range(len(hosts)) if rank != victim], seconds=100)
    for ranks, seconds, message in results:
        assert ranks == [victim], message
        assert seconds < (2 * slowness if how == KILL else 2 * deadline + 2), message
        assert f"rank {victim} (host {hosts[victim]})" in message
    return [message for *_, message in results]


def together(me, options, store=None):
    """Starting processes and GPUs may take longer than the deadline."""
    torch.ones(1, device=me.device).sum().item()
    me.join(**options)
    store = store or me.store()
    store.set(f"ready {me.rank}", "+")
    store.wait([f"ready {rank}" for rank in range(me.size)])
    return timedelta(seconds=options["seconds"])


def settled(me, group=None):
    torch.ones(1, device=me.device).sum().item()
    crossdock.check(group)


def falling_before(me, victim, how, options, moment):
    timeout = together(me, options)
    tensor = torch.ones(1 << 20, device=me.device)
    if moment != "the first operation":
        dist.all_reduce(tensor)
        settled(me)
    if me.rank == victim and moment == "a subgroup":
        fall(me, how)
    group = dist.new_group(timeout=timeout) if "subgroup" in moment else None
    if me.rank == victim:
        fall(me, how)

    def call():
        if moment == "a first send":
            dist.send(tensor, victim)
        elif moment == "a first recv":
            dist.recv(tensor, victim)
        else:
            dist.all_reduce(tensor, group=group)
        settled(me, group)

    return blame(me, call)


MOMENTS = ["the first operation", "a subgroup", "a subgroup's operation", "a first send", "a first recv"]


@pytest.mark.parametrize(
    ("moment", "how", "hosts"),
    [(moment, KILL, hosts) for moment, hosts in zip(MOMENTS, itertools.cycle(["aaa", "aba"]))]
    + [("a subgroup's operation", STOP, "aab"), ("the next operation", STOP, "aaa")],
)
def test_a_rank_that_falls_before(device, moment, how, hosts):
    survivors_of(falling_before, hosts, device, 1, how, moment)


class Faltering(dist.Store):
    """Its rank is the last to come to one round of a set-up, and falls before it has told the others."""

    def __init__(self, store, round, fall):
        super().__init__()
        self.store, self.round, self.fall = store, round, fall

    def set(self, key, value):
        self.store.set(key, value)

    def get(self, key):
        return self.store.get(key)

    def check(self, keys):
        return self.store.check(keys)

    def add(self, key, value):
        falters = key.endswith(f"/cpu/0/{self.round}/count")
        time.sleep(0.3 * falters)
        count = self.store.add(key, value)
        if falters:
            self.fall()
        return count


def faltering_in_set_up(me, victim, how, options, round):
    plain = copy.copy(me)
    if me.rank == victim:
        store = Faltering(me.store(), round, lambda: fall(plain, how))
        me.store = lambda: store
    together(me, options, plain.store())
    return blame(plain, dist.barrier)


@pytest.mark.parametrize(("round", "how"), [(0, STOP), (3, STOP), (3, KILL)])
def test_a_rank_that_falls_in_set_up(round, how):
    survivors_of(faltering_in_set_up, "abab", "cpu", 0, how, round)


def beside_a_late_rank(me, victim, how, options):
    together(me, options)
    tensor = torch.ones(4, device=me.device)
    dist.all_reduce(tensor)
    if me.rank == victim:
        dist.all_reduce(tensor, async_op=True)
        time.sleep(0.2)
        fall(me, how)
    if me.rank == 1:
        me.store().wait(["rank 0 knows"])
    result = blame(me, lambda: (dist.all_reduce(tensor), settled(me)))
    me.store().set("rank 0 knows", "+")
    return result


def test_a_killed_rank_is_named_while_the_wait_is_for_another(device):
    survivors_of(beside_a_late_rank, "aaa", device, 2, KILL)


def in_a_chain(me, victim, how, options, link):
    """Each rank waits for the next, and the first gives up first."""
    timeout = together(me, options)
    tensor = torch.ones(1, device=me.device)
    groups = [dist.new_group([rank, rank + 1], timeout=timeout) for rank in range(me.size - 1)]
    for group in groups[max(me.rank - 1, 0) : me.rank + 1]:
        dist.all_reduce(tensor, group=group)
    rings(me, "batch", [1])
    dist.barrier()
    if me.rank == victim:
        fall(me, how)
    time.sleep(0.2 * me.rank)
    if link == "recv":
        return blame(me, lambda: (dist.recv(tensor, me.rank + 1), settled(me)))
    return blame(me, lambda: (dist.all_reduce(tensor, group=groups[me.rank]), settled(me, groups[me.rank])))


@pytest.mark.parametrize(("how", "link"), [(STOP, "recv"), (STOP, "groups"), (KILL, "groups")])
def test_the_end_of_a_chain_of_waits_is_blamed(device, how, link):
    first = survivors_of(in_a_chain, "aabb", device, 3, how, link)[0]
    if how == STOP:
        assert "; the cause is rank 3 (host b)" in first
        assert "rank 1 (host a): waiting for rank 2 in group" in first
        assert "rank 3 (host b): no answer" in first


def waiting_for_anyone(me):
    if me.rank == 1:
        return dist.send(torch.ones(1), 0)
    if me.rank == 0:
        dist.recv(torch.ones(1))
        with pytest.raises(crossdock.Error, match="exited or left") as caught:
            dist.recv(torch.ones(1))
        return caught.value.ranks
    return None


def test_a_recv_from_anyone_ends_when_all_have_left(pool):
    assert pool.run(waiting_for_anyone, [""] * 3, "cpu")[0] == [1, 2]


def keeping_the_store(me, victim, how, options, call):
    meeting = me.store()
    if me.rank == 0:
        store = served_store()
        meeting.set("port", str(store.port))
    port, me.store_path = me.store_path, int(meeting.get("port"))
    together(me, options)
    me.store_path = port
    if me.rank == 0:
        time.sleep(0.3)
        fall(me, how)
    if call == "barrier":
        return blame(me, dist.barrier)
    meeting.wait(["fell"])
    time.sleep(0.1)
    return blame(me, lambda: dist.send(torch.ones(1), 3 - me.rank))


@pytest.mark.parametrize("call", ["barrier", "send"])
@pytest.mark.parametrize("how", [KILL, STOP])
def test_the_rank_that_serves_the_store_falls(how, call):
    store = served_store()
    with Pool() as pool:
        pool.start(
            keeping_the_store, "aab", "cpu", store.port, 0, how, {"seconds": DEADLINE}, call, join=None
        )
        for ranks, seconds, message in pool.results([1, 2], seconds=60):
            assert ranks == [0], message
            assert seconds < (2 if how == KILL else DEADLINE + 5)


def at_random(me, victim, how, options, seed, slowness):
    timeout = together(me, options)
    choose = random.Random(seed)
    if me.rank == victim:
        threading.Timer(slowness * 10 ** choose.uniform(-3.5, -0.2), fall, (me, how)).start()
    else:
        choose.random()

    def program():
        again = dist.new_group(timeout=timeout)
        for step in itertools.count():
            elements, kind = int(10 ** choose.uniform(0, 5.3)), choose.randrange(4)
            try:
                if kind < 2:
                    check_collectives(me, elements, step=step, async_op=step % 2, group=[None, again][kind])
                elif kind == 2:
                    check_layer(me, Case((elements % 200, 7), 256, 11, 3, step=step))
                else:
                    rings(me, "batch", [elements])
            except AssertionError:
                # On a GPU a failed operation's results are spoilt, and the group says so.
                if me.device.type == "cuda":
                    settled(me), settled(me, again)
                raise

    return blame(me, program)


def random_fault(seed, device, layouts=("aaa", "aaaa", "aab", "abc", "abab"), slowness=1):
    choose = random.Random(-seed - 1)
    hosts = choose.choice(layouts)
    victim, how = choose.randrange(len(hosts)), choose.choice([KILL, STOP])
    try:
        survivors_of(at_random, hosts, device, victim, how, seed, slowness, slowness=slowness)
    except AssertionError as error:
        raise AssertionError(f"seed {seed}: rank {victim} of {hosts}, {how.name}") from error


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("trials", [6, pytest.param(200, marks=pytest.mark.long)])
def test_a_random_rank_falls_at_a_random_point(device, trials):
    # Most of a trial is spent waiting.
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(random_fault, range(trials), itertools.repeat(device)))


ON_TWO_NODES = """
    import os, signal, subprocess, sys, time
    from datetime import timedelta
    import crossdock, torch, torch.distributed as dist

    # Or torchrun would end the others when one fails.
    if os.fork():
        os.wait()
        sys.exit(time.sleep(1))
    crossdock.init("cpu", timeout=timedelta(seconds=60))
    rank = dist.get_rank()
    first, cut, killed = (dist.new_group(timeout=timedelta(seconds=seconds)) for seconds in (2, 2, 60))
    dist.barrier()
    dist.barrier(cut)
    if sys.argv[1] == "killed" and rank >= 2:
        os.kill(os.getpid(), signal.SIGKILL)
    if sys.argv[1] == "cut" and rank % 2 == 0:
        time.sleep(0.2)
        subprocess.run("tc qdisc add dev eth0 root pfifo limit 0".split(), check=True)
    time.sleep(0.5)
    for group in [killed] if sys.argv[1] == "killed" else [cut, first]:
        started = time.monotonic()
        try:
            dist.barrier(group)
        except crossdock.Error as error:
            sys.stdout.write(f"{rank} {time.monotonic() - started} {error.ranks}\\n")
    sys.stdout.flush()
    if sys.argv[1] == "cut" and rank % 2 == 0:
        time.sleep(1.5)
        subprocess.run("tc qdisc del dev eth0 root".split(), check=True)
    os._exit(0)
"""


def verdicts_on_two_nodes(tmp_path, fate):
    process = on_two_hosts(
        ["192.0.2.1/24", "192.0.2.2/24"], script(tmp_path, ON_TWO_NODES), fate, cwd=tmp_path
    )
    lines = [line.split(maxsplit=2) for line in output_of(process).splitlines()]
    return [(int(rank), float(seconds), blamed) for rank, seconds, blamed in lines]


def test_a_node_that_is_killed_before_a_subgroups_operation(tmp_path):
    verdicts = verdicts_on_two_nodes(tmp_path, "killed")
    assert sorted((rank, blamed) for rank, _, blamed in verdicts) == [(0, "[2, 3]"), (1, "[2, 3]")]
    assert all(seconds < 2 for _, seconds, _ in verdicts)


def test_a_cut_network_is_named_at_the_deadline_in_set_up_too(tmp_path):
    verdicts = verdicts_on_two_nodes(tmp_path, "cut")
    other_side = ["[2, 3]", "[2, 3]", "[0, 1]", "[0, 1]"]
    assert sorted((rank, blamed) for rank, _, blamed in verdicts) == sorted(2 * list(enumerate(other_side)))
    assert all(seconds < 8 for _, seconds, _ in verdicts)


def stuck(me):
    tensor = torch.ones(3, device=me.device)
    dist.all_reduce(tensor)
    dist.barrier()
    if me.rank == 2:
        time.sleep(0.5)
        view = crossdock.status(recent=2)
        me.store().set("stuck", "+")
        me.store().wait(["seen"])
    dist.broadcast(tensor, 0)
    settled(me)
    return view if me.rank == 2 else None


def test_a_live_job_shows_where_each_rank_is(device, tmp_path):
    store = served_store()
    with Pool() as pool:
        pool.start(stuck, ["here", "here", "there"], device, store.port)
        store.wait(["stuck"])
        outside = output_of(python("-m", "crossdock", "status", cwd=tmp_path))
        store.set("seen", "+")
        inside = pool.results(range(3))[2]
    operation = {"cpu": "CPU operation 2", "cuda": "CUDA operation 1"}[device]
    waiting = (
        f"(host here): waiting for rank 2 in group 0, {operation}, broadcast(float32, 3 elements, root 0)"
    )
    assert f"ranks 0-1 {waiting}" in outside
    assert "rank 2 (host there): last started group 0, CPU operation" in outside
    assert waiting in inside
    assert inside.count(" s ago: ") >= 4 and "all_reduce(float32, 3 elements, sum)" in inside
    with pytest.raises(ValueError, match="recent must be from 0 to 64"):
        crossdock._group.checked_recent(65)
