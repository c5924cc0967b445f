"""Tells one start of a job from those before it.

torchrun's store outlives a restart, with the dead ranks' keys in it, and its restart count differs between
nodes and ignores changes of membership. So the ranks agree on a number of their own.
"""

import os
import time
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

from crossdock._error import Error

LONGEST_PAUSE = 0.1


def _polls(timeout: timedelta) -> Iterator[None]:
    started = time.monotonic()
    yield
    while (waited := time.monotonic() - started) < timeout.total_seconds():
        time.sleep(min(waited / 16, LONGEST_PAUSE))
        yield


def agree(store: dist.Store, group: str, rank: int, global_ranks: list[int], timeout: timedelta) -> str:
    """Rank 0 opens an attempt, and closes it once all have taken a ticket. A later ticket is for the next."""
    if "TORCHELASTIC_RESTART_COUNT" not in os.environ:
        return "0"
    store = dist.PrefixStore("crossdock/attempts", store)
    attempt, ticket, closed_at = store.add("newest", int(rank == 0)), 0, None
    for _ in _polls(timeout):
        if not ticket:
            store.set(f"{attempt}/rank {rank}", "+")
            ticket = store.add(f"{attempt}/tickets", 1)
        newest = store.add("newest", 0)
        if rank == 0 and store.add(f"{attempt}/tickets", 0) >= len(global_ranks):
            store.set(f"{attempt}/closed at", str(len(global_ranks)))
        closed_at = int(store.get(f"{attempt}/closed at")) if store.check([f"{attempt}/closed at"]) else None
        if closed_at and ticket <= closed_at:
            return str(attempt)
        if newest != attempt:
            attempt, ticket = newest, 0
    absent = [each for i, each in enumerate(global_ranks) if not store.check([f"{attempt}/rank {i}"])]
    absent = global_ranks[:1] if closed_at or not absent else absent
    names = ", ".join(f"rank {each}" for each in absent)
    raise Error(
        f"crossdock group {group}: {names} did not make the group within the timeout of "
        f"{timeout.total_seconds():g} s",
        absent,
    )
