"""The installed package, from outside the checkout."""

import subprocess

import crossdock
import pytest
import torch
from crossdock import _fit
from programs import output_of, python, script, torchrun


def test_the_name_works_with_no_import_and_no_gpu_context(tmp_path):
    source = """
        import sys, torch, torch.distributed as dist
        assert "crossdock" not in sys.modules
        dist.init_process_group("crossdock")
        gathered = [None, None]
        dist.all_gather_object(gathered, dist.get_rank())
        dist.barrier()
        assert gathered == [0, 1] and not torch.cuda.is_initialized()
        # Neither waited for nor destroyed.
        dist.all_reduce(torch.ones(1_000_000), async_op=True)
    """
    output_of(torchrun(2, script(tmp_path, source), cwd=tmp_path))


def test_init_without_torchrun_is_a_group_of_one(tmp_path):
    source = "import crossdock, torch; print(crossdock.init().type, torch.distributed.get_world_size())"
    expected = "cuda" if torch.cuda.device_count() else "cpu"
    assert output_of(python("-c", source, cwd=tmp_path)).split() == [expected, "1"]


def test_another_pytorch_gets_one_sentence(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.1")
    with pytest.raises(
        ImportError, match=r"built for PyTorch 2\.\d+ .* this is PyTorch 2\.99 .* pip install"
    ):
        _fit.check_torch()


def test_no_driver_library_is_linked():
    needed = subprocess.check_output(["ldd", crossdock._native.__file__], text=True)
    assert "libtorch_cpu" in needed
    assert not any(name in needed for name in ("libcuda.so", "libibverbs", "libnccl", "nvshmem"))
