"""Ranks compare notes through the store, which still works when the group does not."""

import json
import os
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

POLL_SECONDS = 0.05


def open_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Unlike env://, this does not wait for the other ranks, so those that are missing can be named."""
    if size == 1:
        return dist.HashStore()
    store = dist.TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        timeout=timeout,
        wait_for_workers=False,
    )
    # torchrun's store outlives a restart.
    return dist.PrefixStore(f"doctor {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def gather(
    store: dist.Store, step: str, rank: int, note: Any, ranks: Iterable[int], timeout: timedelta
) -> dict[int, Any]:
    """Posts this rank's note, and returns those that `ranks` post in time."""
    keys = {each: f"{step}/{each}" for each in ranks}
    store.set(keys[rank], json.dumps(note))
    deadline = time.monotonic() + timeout.total_seconds()
    while not store.check(list(keys.values())) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return {each: json.loads(store.get(key)) for each, key in keys.items() if store.check([key])}
