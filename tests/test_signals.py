"""Ctrl-C, and ranks that are killed."""

import contextlib
import os
import signal
import tempfile
import threading
import time

import crossdock
import pytest
import torch
import torch.distributed as dist
from ranks import CONTEXT, run_rank
from test_failures import failure_of
from test_messages import rings


def ctrl_c_soon():
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()


def interrupted(me, wait):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    me.join()
    tensor = torch.ones(3, device=me.device)
    if wait != "set-up":
        crossdock.reserve(None, me.device)
    if wait == "recv":
        rings(me, "batch", [1])
    store = dist.FileStore(me.store_path + "-turns", -1)
    if me.rank == 1:
        store.wait(["interrupted"])
        return failure_of(dist.all_reduce, tensor) if wait != "set-up" else None
    calls = {
        "async": lambda: dist.all_reduce(tensor, async_op=True).wait(),
        "recv": lambda: dist.recv(tensor, 1),
        "first recv": lambda: dist.recv(tensor, 1),
    }
    ctrl_c_soon()
    with pytest.raises(KeyboardInterrupt):
        # Python raises it at its next chance.
        with contextlib.suppress(crossdock.Error):
            calls.get(wait, lambda: dist.all_reduce(tensor))()
            tensor.sum().item()
        time.sleep(10)
    store.set("interrupted", "+")
    return None


@pytest.mark.parametrize("wait", ["set-up", "sync", "async", "recv", "first recv"])
def test_ctrl_c_ends_the_wait_and_the_others_hear_of_it(run_on, wait):
    heard = run_on(interrupted, ["", ""], wait, join=None)[1]
    if wait != "set-up":
        assert heard[1] == [0]
        assert "was interrupted while" in heard[0]


def carrying_on(me, own_handler):
    caught = []
    signal.signal(signal.SIGINT, (lambda *_: caught.append(1)) if own_handler else signal.default_int_handler)
    me.join()
    tensor = torch.ones(1, device=me.device)
    dist.all_reduce(tensor)
    if me.rank == 1:
        time.sleep(1.3)
    elif own_handler:
        ctrl_c_soon()
    else:
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            caught.append(1)
    dist.all_reduce(tensor)
    return tensor.item(), caught


@pytest.mark.parametrize("own_handler", [False, True])
def test_ctrl_c_spares_clean_up_and_programs_that_handle_it(run_on, own_handler):
    assert run_on(carrying_on, ["", ""], own_handler, join=None) == [(4, [1]), (4, [])]


def killed_with_a_child(me, pipe):
    dist.all_reduce(torch.ones(1))
    if me.rank == 0:
        pipe.send(failure_of(dist.all_reduce, torch.ones(1)))
    elif os.fork() == 0:
        # It outlives its parent, as a DataLoader's worker does for a while.
        pipe.poll(120)
        os._exit(0)
    else:
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_forked_child_does_not_hide_its_parents_death(hosts):
    ours, theirs = CONTEXT.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        jobs = [
            (killed_with_a_child, (theirs,), rank, hosts, "cpu", f"{folder}/store", {}) for rank in (0, 1)
        ]
        ranks = [CONTEXT.Process(target=run_rank, args=job) for job in jobs]
        for rank in ranks:
            rank.start()
        assert ours.poll(100)
        message, at_fault = ours.recv()
        ours.close()
        for rank in ranks:
            rank.join()
    assert at_fault == [1]
    assert "exited or left" in message
