"""Ranks that fall at random points, on an RDMA device. Run by tests/over-verbs."""

import multiprocessing
import os

import ranks
from test_casualties import random_fault

TRIALS = 10
# Of an emulated guest.
SLOWNESS = 10

if __name__ == "__main__":
    os.environ.update(CROSSDOCK_NETWORK="verbs", RES_OPTIONS="attempts:0")
    # Importing PyTorch again would take a minute.
    ranks.CONTEXT = multiprocessing.get_context("fork")
    for seed in range(TRIALS):
        random_fault(seed, "cpu", ("ab", "aba", "abc"), SLOWNESS)
    print(f"{TRIALS} faults over verbs passed")
