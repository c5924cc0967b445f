import os

import pytest
import torch
from ranks import Pool

# A TCPStore asks DNS for the name of every caller, even on loopback, and a lost reply stops it for seconds.
os.environ["RES_OPTIONS"] = "attempts:0"

NEEDS_GPU = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a GPU")


@pytest.fixture(scope="session")
def pool():
    pool = Pool()
    yield pool
    pool.close()


def runner(pool, device, layout):
    def run(function, ranks, *arguments, join=(), **options):
        if isinstance(ranks, str | list):
            hosts = list(ranks)
        else:
            # Interleaved, and uneven for most odd numbers.
            hosts = [
                "abc"[rank % (2 if ranks <= 8 else 3)] if layout == "hosts" else "" for rank in range(ranks)
            ]
        return pool.run(function, hosts, device, *arguments, join=None if join is None else options)

    return run


@pytest.fixture(params=["local", "hosts"])
def layout(request):
    """All ranks on one host, and then on emulated hosts."""
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture
def run(pool, device, layout):
    """run(function, ranks, *arguments, **options), on the CPU and again on the GPUs, in each layout."""
    return runner(pool, device, layout)


@pytest.fixture
def run_cpu(pool, layout):
    return runner(pool, "cpu", layout)


@pytest.fixture(params=[pytest.param("cuda", marks=NEEDS_GPU)])
def run_cuda(pool, request, layout):
    return runner(pool, request.param, layout)


@pytest.fixture
def run_on(pool, device):
    """As `run`, with a letter for each rank's host in place of the number of ranks."""
    return runner(pool, device, None)


SETTINGS = {
    "small window": {"window_size": "2MiB"},
    "one slot": {"seams": {"max_depth": 1}},
    "no bulk copies": {"seams": {"bulk_copies": False}},
    "no peer access": {"peer_access": False},
    "one SM": {"num_sms": 1},
}


@pytest.fixture(params=SETTINGS)
def options(request):
    """Each setting that takes another path."""
    return SETTINGS[request.param]
