"""Starts PyTorch's own NCCL backend for a group that hands collectives to it."""

import ctypes
import os
import platform
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

RUNTIME_CONNECT = "NCCL_RUNTIME_CONNECT"
NVLS = "NCCL_NVLS_ENABLE"
MNNVL = "NCCL_MNNVL_ENABLE"
FIRST_WITHOUT_HANG = (2, 30, 4)

NVML_SUCCESS = 0
NVML_ERROR_NOT_SUPPORTED = 3
NVML_GPU_FABRIC_STATE_NOT_SUPPORTED = 0
NVML_GPU_FABRIC_STATE_COMPLETED = 3


@dataclass(frozen=True, kw_only=True)
class Host:
    """None stands for unknown."""

    nccl_version: tuple[int, int, int] | None
    machine: str
    is_gb10: bool
    has_multi_node_nvlink: bool | None


def _reads_as_zero(value: str) -> bool:
    """NCCL ignores an empty value, and gives any other to strtoll, for which "false" is 0 too."""
    return bool(value) and not re.match(r"\s*[+-]?(0[xX]0*[1-9a-fA-F]|0+[1-7]|[1-9])", value)


def features_that_hang(host: Host, settings: Mapping[str, str]) -> list[str]:
    """The variables to set to 0, for a hang in NCCL's set-up that TensorRT-LLM reports."""
    if host.nccl_version is None or host.nccl_version >= FIRST_WITHOUT_HANG:
        return []
    if not _reads_as_zero(settings.get(RUNTIME_CONNECT, "")):
        return []
    if host.is_gb10:
        features = [MNNVL]
    elif host.machine == "x86_64" and host.has_multi_node_nvlink is False:
        features = [NVLS, MNNVL]
    else:
        features = []
    return [name for name in features if name not in settings]


def _user_settings() -> dict[str, str]:
    """As NCCL will see them: the environment, then the user's file, then the system's."""
    # os.environ misses what native libraries have set.
    getenv = ctypes.PyDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    values = {name: getenv(name.encode()) for name in (RUNTIME_CONNECT, NVLS, MNNVL)}
    settings = {name: os.fsdecode(value) for name, value in values.items() if value is not None}
    for path in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        try:
            lines = Path(path).read_text(errors="replace").splitlines()
        except OSError:
            continue
        for name, equals, value in (line.partition("=") for line in lines):
            if equals and name in values:
                settings.setdefault(name, value)
    return settings


class _FabricInfo(ctypes.Structure):
    """nvmlGpuFabricInfo_v2_t"""

    _fields_ = (
        ("version", ctypes.c_uint),
        ("cluster_uuid", ctypes.c_ubyte * 16),
        ("status", ctypes.c_int),
        ("clique_id", ctypes.c_uint),
        ("state", ctypes.c_ubyte),
        ("health_mask", ctypes.c_uint),
    )


def _has_multi_node_nvlink(gpu_uuid: str) -> bool | None:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        get_fabric_info = nvml.nvmlDeviceGetGpuFabricInfoV
    except (OSError, AttributeError):
        return None
    if nvml.nvmlInit_v2() != NVML_SUCCESS:
        return None
    gpu = ctypes.c_void_p()
    fabric = _FabricInfo(version=ctypes.sizeof(_FabricInfo) | 2 << 24)
    result = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu_uuid}".encode(), ctypes.byref(gpu))
    if result == NVML_SUCCESS:
        result = get_fabric_info(gpu, ctypes.byref(fabric))
    nvml.nvmlShutdown()
    if result != NVML_SUCCESS:
        return False if result == NVML_ERROR_NOT_SUPPORTED else None
    if fabric.state not in (NVML_GPU_FABRIC_STATE_NOT_SUPPORTED, NVML_GPU_FABRIC_STATE_COMPLETED):
        return None
    # The NVSwitches of a lone host complete too, but belong to no cluster.
    return fabric.state == NVML_GPU_FABRIC_STATE_COMPLETED and any(fabric.cluster_uuid)


def _loaded_version() -> tuple[int, int, int] | None:
    """torch.cuda.nccl.version() is the one that PyTorch was compiled with."""
    nccl: Any = dist.ProcessGroupNCCL
    major, minor, patch = nccl.get_runtime_nccl_version()
    return (major, minor, patch) if major else None


def _probe(device: torch.device) -> Host:
    gpu = torch.cuda.get_device_properties(device)
    return Host(
        nccl_version=_loaded_version(),
        machine=platform.machine(),
        is_gb10=(gpu.major, gpu.minor) == (12, 1) and bool(gpu.is_integrated),
        has_multi_node_nvlink=_has_multi_node_nvlink(str(gpu.uuid)),
    )


def avoid_setup_hang(host: Host) -> None:
    if features := features_that_hang(host, _user_settings()):
        os.environ.update(dict.fromkeys(features, "0"))
        sys.stderr.write(
            f"crossdock: setting {' and '.join(f'{name}=0' for name in features)}, because NCCL before "
            f"{'.'.join(map(str, FIRST_WITHOUT_HANG))} can hang on this host with {RUNTIME_CONNECT}=0\n"
        )


def start(store: dist.Store, rank: int, size: int, timeout: timedelta, device: torch.device) -> Any:
    """Returns a connected ProcessGroupNCCL. Collective. `store` must be for this call alone."""
    if not dist.is_nccl_available():
        raise RuntimeError("this PyTorch was built without NCCL")
    torch.cuda.set_device(device)
    avoid_setup_hang(_probe(device))
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    # Newer PyTorch gives the name to a rewrite, which must be told its GPU when it is made.
    is_rewrite = nccl is getattr(torch._C._distributed_c10d, "ProcessGroupNCCL2", None)
    backend = nccl(store, rank, size, options, *([device] if is_rewrite else []))
    backend.eager_connect_single_device(device)
    return backend
