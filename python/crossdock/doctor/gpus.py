"""Whether this build runs on the GPUs, and how well they reach each other."""

import ctypes
from itertools import permutations
from typing import NamedTuple

import torch

from crossdock import _built_for, _group
from crossdock.doctor.report import Finding

CU_DEVICE_ATTRIBUTE_MPS_ENABLED = 133


class Gpu(NamedTuple):
    uuid: str
    has_mps: bool


def check_architecture(name: str, major: int, minor: int, built: str) -> Finding:
    """`built` is in CMake's form. Machine code runs on later GPUs of its major version, and PTX on all."""
    gpu = f"{name} ({major}.{minor})"
    if major < 8:
        return Finding("problem", "GPU", f"{gpu} is older than 8.0", "hide it with CUDA_VISIBLE_DEVICES")
    for number, _, kind in (target.partition("-") for target in built.split(";") if target):
        if int(number) <= major * 10 + minor and (kind == "virtual" or int(number) // 10 == major):
            return Finding("ok", "GPU", f"{gpu} runs this build")
    fix = f"TORCH_CUDA_ARCH_LIST={major}.{minor} pip install --force-reinstall --no-cache-dir, from source"
    return Finding("problem", "GPU", f"{gpu} cannot run a build for {built}", fix)


def check_peer_access(reaches: dict[tuple[int, int], bool]) -> list[Finding]:
    if apart := sorted({(min(pair), max(pair)) for pair, reached in reaches.items() if not reached}):
        text = f"no peer access for {', '.join(f'{a}-{b}' for a, b in apart)}: their groups use host memory"
        return [Finding("remark", "GPU", text, "group the GPUs that `nvidia-smi topo -p2p w` shows as OK")]
    return [Finding("ok", "GPU", "all visible GPUs have peer access")] if reaches else []


def check_sharing(mine: Gpu, everyone: list[Gpu]) -> Finding:
    sharers = sum(gpu.uuid == mine.uuid for gpu in everyone)
    if sharers == 1:
        return Finding("ok", "MPS", f"{'on' if mine.has_mps else 'off'}, and the rank has a GPU of its own")
    if mine.has_mps:
        return Finding("ok", "MPS", f"on, and {sharers} ranks share a GPU")
    text = f"off, so {sharers} ranks take turns on a GPU, at milliseconds each"
    return Finding("remark", "MPS", text, "run `nvidia-cuda-mps-control -d` first, or one rank per GPU")


def _has_mps(index: int) -> bool:
    """PyTorch does not expose this attribute. A driver too old to know it leaves the 0."""
    driver = ctypes.CDLL("libcuda.so.1")
    device, enabled = ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetAttribute(ctypes.byref(enabled), CU_DEVICE_ATTRIBUTE_MPS_ENABLED, device)
    return bool(enabled.value)


def examine() -> tuple[list[Finding], Gpu | None]:
    """Also selects this rank's GPU, as crossdock.init does, and returns it."""
    # This count comes from NVML, which also sees GPUs that CUDA cannot start on.
    if torch.cuda.device_count() == 0:
        return [Finding("remark", "GPU", "PyTorch sees none, so only CPU tensors work")], None
    try:
        torch.cuda.init()
        index = _group._pick_device("cuda").index
        visible = [torch.cuda.get_device_properties(each) for each in range(torch.cuda.device_count())]
        pairs = permutations(range(len(visible)), 2)
        reaches = {pair: torch.cuda.can_device_access_peer(*pair) for pair in pairs}
        mine = Gpu(str(visible[index].uuid), _has_mps(index))
    except (RuntimeError, OSError, torch.cuda.DeferredCudaCallError) as error:
        fix = f"see in nvidia-smi that the GPU is free and that the driver supports CUDA {torch.version.cuda}"
        return [Finding("problem", "GPU", f"CUDA cannot start: {error}".splitlines()[0], fix)], None
    fits = [check_architecture(gpu.name, gpu.major, gpu.minor, _built_for.ARCHITECTURES) for gpu in visible]
    return [*fits, *check_peer_access(reaches)], mine
