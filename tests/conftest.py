import pytest
import torch
from ranks import Pool

NEEDS_GPU = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a GPU")


@pytest.fixture(scope="session")
def pool():
    pool = Pool()
    yield pool
    pool.close()


def runner(pool, device):
    def run(function, size, *arguments, join=(), **options):
        return pool.run(function, size, device, *arguments, join=None if join is None else options)

    return run


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture
def run(pool, device):
    """run(function, ranks, *arguments, **options), on the CPU and again on the GPUs."""
    return runner(pool, device)


@pytest.fixture
def run_cpu(pool):
    return runner(pool, "cpu")


@pytest.fixture(params=[pytest.param("cuda", marks=NEEDS_GPU)])
def run_cuda(pool, request):
    return runner(pool, request.param)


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
