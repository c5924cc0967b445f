import ctypes
import os
from dataclasses import replace
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from crossdock import _nccl
from crossdock._nccl import MNNVL, NVLS, RUNTIME_CONNECT, Host

LONE = Host(nccl_version=(2, 30, 3), machine="x86_64", is_gb10=False, has_multi_node_nvlink=False)
GB10 = replace(LONE, machine="aarch64", is_gb10=True)
EAGER = {RUNTIME_CONNECT: "0"}

DECISIONS = {
    "the reported case": (LONE, EAGER, [NVLS, MNNVL]),
    "much older": (replace(LONE, nccl_version=(2, 9, 9)), EAGER, [NVLS, MNNVL]),
    "fixed": (replace(LONE, nccl_version=(2, 30, 4)), EAGER, []),
    "newer": (replace(LONE, nccl_version=(2, 31, 0)), EAGER, []),
    "unknown version": (replace(LONE, nccl_version=None), EAGER, []),
    "connects late by default": (LONE, {}, []),
    "connects late on request": (LONE, {RUNTIME_CONNECT: "1"}, []),
    "a fabric": (replace(LONE, has_multi_node_nvlink=True), EAGER, []),
    "unknown fabric": (replace(LONE, has_multi_node_nvlink=None), EAGER, []),
    "another Arm host": (replace(LONE, machine="aarch64"), EAGER, []),
    "GB10": (GB10, EAGER, [MNNVL]),
    "GB10 with unknown fabric": (replace(GB10, has_multi_node_nvlink=None), EAGER, [MNNVL]),
    "GB10, fixed": (replace(GB10, nccl_version=(2, 30, 4)), EAGER, []),
    "GB10, connects late": (GB10, {}, []),
    "GB10, the user's MNNVL": (GB10, {**EAGER, MNNVL: "1"}, []),
    "the user's NVLS": (LONE, {**EAGER, NVLS: "1"}, [MNNVL]),
    "the user's MNNVL": (LONE, {**EAGER, MNNVL: "2"}, [NVLS]),
    "the user's both": (LONE, {**EAGER, NVLS: "0", MNNVL: ""}, []),
}


@pytest.mark.parametrize(("host", "settings", "expected"), DECISIONS.values(), ids=DECISIONS)
def test_only_the_reported_case_switches_features_off(host, settings, expected):
    assert _nccl.features_that_hang(host, settings) == expected


def test_zero_is_whatever_strtoll_reads_as_zero():
    for value in ["0", "00", " 0", "-0", "0x0", "0x", "08", "0.5", "false", "1", "01", "0x0a", "-1", "10 "]:
        is_zero = ctypes.CDLL(None).strtoll(value.encode(), None, 0) == 0
        assert bool(_nccl.features_that_hang(LONE, {RUNTIME_CONNECT: value})) == is_zero, value
    assert _nccl.features_that_hang(LONE, {RUNTIME_CONNECT: ""}) == []


FABRICS = {
    "a cluster": (0, 3, 7, True),
    "one host's switches": (0, 3, 0, False),
    "no switches": (0, 0, 0, False),
    "an older GPU": (3, 0, 0, False),
    "still joining": (0, 2, 0, None),
    "an error": (999, 0, 0, None),
}


@pytest.mark.parametrize(("result", "state", "cluster", "expected"), FABRICS.values(), ids=FABRICS)
def test_only_a_cluster_is_a_multi_node_fabric(monkeypatch, result, state, cluster, expected):
    def get_fabric_info(gpu, reference):
        reference._obj.state = state
        reference._obj.cluster_uuid[-1] = cluster
        return result

    nvml = Mock(nvmlDeviceGetGpuFabricInfoV=get_fabric_info)
    nvml.nvmlInit_v2.return_value = nvml.nvmlDeviceGetHandleByUUID.return_value = 0
    monkeypatch.setattr(ctypes, "CDLL", lambda name: nvml)
    assert _nccl._has_multi_node_nvlink("0") is expected


@pytest.fixture
def home(tmp_path, monkeypatch):
    """No setting but the test's, and none left behind."""
    if os.path.exists("/etc/nccl.conf"):
        pytest.skip("this machine has NCCL settings of its own")
    for name in (RUNTIME_CONNECT, NVLS, MNNVL, "NCCL_CONF_FILE"):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    yield tmp_path
    os.unsetenv(RUNTIME_CONNECT)


def test_the_guard_sees_a_native_setting_and_speaks_once(home, capsys):
    os.putenv(RUNTIME_CONNECT, "0")
    _nccl.avoid_setup_hang(LONE)
    _nccl.avoid_setup_hang(LONE)
    assert os.environ[NVLS] == os.environ[MNNVL] == "0"
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{NVLS}=0 and {MNNVL}=0" in line


@pytest.mark.parametrize(
    ("environment", "expected"),
    [({}, [MNNVL]), ({RUNTIME_CONNECT: "1"}, []), ({"NCCL_CONF_FILE": "other.conf"}, [NVLS])],
)
def test_settings_in_files_count_as_the_users(home, monkeypatch, environment, expected):
    (home / ".nccl.conf").write_text(f"{RUNTIME_CONNECT}=0\n{RUNTIME_CONNECT}=1\n{NVLS}=1\n#{MNNVL}=1\n")
    (home / "other.conf").write_text(f"{RUNTIME_CONNECT}=0\n{MNNVL}=1")
    monkeypatch.chdir(home)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    _nccl.avoid_setup_hang(LONE)
    assert [name for name in (NVLS, MNNVL) if name in os.environ] == expected


def starting(me):
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    host = _nccl._probe(me.device)
    assert host.nccl_version >= (2, 0, 0) and host.has_multi_node_nvlink is not None
    backend = _nccl.start(dist.HashStore(), 0, 1, timedelta(seconds=42), me.device)
    assert isinstance(backend, dist.ProcessGroupNCCL)
    assert backend.options._timeout == timedelta(seconds=42)
    received = torch.zeros(4, device=me.device)
    backend.alltoall_base(received, torch.ones_like(received), [], [], dist.AllToAllOptions()).wait()
    assert received.tolist() == [1] * 4
    backend.shutdown()


@pytest.mark.parametrize("layout", ["local"])
def test_start_gives_a_working_nccl_backend(run_cuda):
    run_cuda(starting, 1, join=None)
