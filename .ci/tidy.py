"""Runs clang-tidy on every C++ and CUDA source, tests included."""

import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

# Where PyTorch's own wheels put CUDA's headers, if the machine has no toolkit.
CUDA = os.environ.get("CUDA_HOME") or str(Path(torch.__path__[0], "../nvidia/cu13"))
# For the standard library that the build uses.
GCC = Path(subprocess.check_output(["g++", "-print-libgcc-file-name"], text=True)).parent
SYSTEM = [
    f"{torch.__path__[0]}/include",
    sysconfig.get_path("include"),
    f"{CUDA}/include",
    f"{CUDA}/include/cccl",
    "build/catch2/usr/include",
]
FLAGS = [
    *(
        "-std=c++23",
        f"--gcc-install-dir={GCC}",
        "-Icsrc",
        "-DCROSSDOCK_WITH_CUDA",
        "-DCROSSDOCK_WITH_VERBS",
        '-DCROSSDOCK_VERSION=""',
        '-DCROSSDOCK_ARCHITECTURES=""',
    ),
    *(f"-isystem{folder}" for folder in SYSTEM),
]
# It stands in for other files.
WITHOUT_VERBS = Path("csrc/transport/verbs_absent.cpp")
CUDA_FLAGS = ["-xcuda", f"--cuda-path={CUDA}", "--cuda-gpu-arch=sm_90", "--cuda-device-only", "-nocudalib"]
CUDA_FLAGS += ["-Wno-unknown-cuda-version", "-Xclang", "-target-sdk-version=12.8", "-idirafter", "build/tidy"]

# Clang includes these for every CUDA source, but CUDA 13 need not have them.
Path("build/tidy").mkdir(parents=True, exist_ok=True)
for header in ("texture_fetch_functions.h", "curand_mtgp32_kernel.h"):
    Path("build/tidy", header).touch()


def passes(source: Path) -> bool:
    flags = FLAGS + (CUDA_FLAGS if source.suffix == ".cu" else [])
    tidy = subprocess.run(["clang-tidy", "--quiet", source, "--", *flags], capture_output=True, text=True)
    print(tidy.stdout + tidy.stderr if tidy.returncode else f"clang-tidy: {source}", flush=True)
    return tidy.returncode == 0


def as_one(folder: Path, pattern: str) -> Path:
    """Most of the time goes into the headers that a folder's sources share."""
    joined = Path("build/tidy", f"{folder.name}.cpp")
    files = sorted(set(folder.glob(pattern)) - {WITHOUT_VERBS})
    lines = (f'#include "{file.resolve()}"  // NOLINT\n' for file in files)
    joined.write_text("".join(lines))
    return joined


sources = [Path(name) for name in sys.argv[1:]] or [
    as_one(Path("tests/cpp"), "*_test.cpp"),
    *(as_one(folder, "*.cpp") for folder in sorted(Path("csrc").iterdir())),
    *Path("csrc").glob("*/*.cu"),
    WITHOUT_VERBS,
]
with ThreadPoolExecutor(os.cpu_count()) as pool:
    results = list(pool.map(passes, [source for source in sources if source.suffix != ".cuh"]))
sys.exit(not all(results))
