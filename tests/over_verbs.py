"""Collectives, messages, dispatch and combine through PyTorch, on an RDMA device. Run by tests/over-verbs."""

import multiprocessing
import tempfile

import crossdock
import torch
import torch.distributed as dist
from ranks import run_rank
from reference import Case, check_collectives, check_layer
from test_messages import rings

HOSTS = ["a", "b", "a"]


def over_verbs(me):
    for step, elements in enumerate([0, 5, 70001]):
        check_collectives(me, elements, step=step, async_op=step == 1)
    gathered = [None] * me.size
    dist.all_gather_object(gathered, me.rank)
    assert gathered == list(range(me.size))
    check_layer(me, Case((37, 0, 130), 1000, 10, 3, torch.bfloat16))
    rings(me, "mixed", [0, 1001, 700_001])
    stats = crossdock.stats()
    assert stats["network"] == "verbs" and stats["network_bytes_sent"] > 0


if __name__ == "__main__":
    torch.set_num_threads(1)
    options = {"window_size": "2MiB", "seconds": 300}
    with tempfile.TemporaryDirectory() as folder:
        # Forked, because importing PyTorch again would take an emulated guest a minute.
        ranks = [
            multiprocessing.get_context("fork").Process(
                target=run_rank, args=(over_verbs, (), rank, HOSTS, "cpu", f"{folder}/store", options)
            )
            for rank in range(len(HOSTS))
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * len(HOSTS)
    print("PyTorch over verbs passed")
