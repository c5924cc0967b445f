"""Builds the extension with CMake, against the PyTorch that is already installed."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
OLDEST_TORCH = (2, 11)
OLDEST_NVCC = (13, 4)  # the first that takes GCC 16
OLDEST_GPU = 80
DEFAULT_ARCHITECTURES = "8.0 9.0 10.0 12.0+PTX"

# Python runs it at every start.
START_UP_LINE = (
    'import os; os.environ.get("CROSSDOCK_REPLACE") and __import__("_crossdock_plugin").answer_to_deep_ep()\n'
)

PROBE = """
import json, torch
gpus = {"%d.%d" % torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
build = dict(dir=torch.__path__[0], version=torch.__version__, cuda=torch.version.cuda)
print(json.dumps(dict(build, gpus=sorted(gpus))))
"""


def find_torch() -> dict[str, Any]:
    """Asks the environment being installed into, which pip hides from a build through these variables."""
    env = dict(os.environ, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    if "pip-build-env" in env.get("PYTHONPATH", ""):
        del env["PYTHONPATH"]
        env.pop("PYTHONNOUSERSITE", None)
    probe = subprocess.run([sys.executable, "-c", PROBE], env=env, capture_output=True, text=True)
    if probe.returncode != 0:
        sys.exit(
            f"{probe.stderr}\nCrossdock builds against your PyTorch, and `import torch` failed: install "
            "PyTorch first, or if it is installed, add --no-build-isolation."
        )
    torch: dict[str, Any] = json.loads(probe.stdout.splitlines()[-1])
    if tuple(map(int, torch["version"].split(".")[:2])) < OLDEST_TORCH:
        sys.exit(f"Crossdock needs PyTorch 2.11 or newer, and this is {torch['version']}.")
    if torch["cuda"] and int(torch["cuda"].split(".")[0]) < OLDEST_NVCC[0]:
        sys.exit(
            f"Crossdock needs a PyTorch for CUDA 13, as PyPI's is, and this one uses CUDA {torch['cuda']}."
        )
    return torch


def architectures(torch: dict[str, Any]) -> str:
    """TORCH_CUDA_ARCH_LIST, or else the visible GPUs, or else every supported one, in CMake's form."""
    visible = " ".join(f"{gpu}+PTX" for gpu in torch["gpus"] if float(gpu) * 10 >= OLDEST_GPU)
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or visible or DEFAULT_ARCHITECTURES
    targets = []
    for entry in re.split(r"[\s;,]+", wanted.strip(";, ")):
        match = re.fullmatch(r"(?:sm_)?(\d+)\.?(\d)[af]?(\+ptx)?", entry.lower())
        if not match:
            sys.exit(f"TORCH_CUDA_ARCH_LIST has '{entry}', but its entries look like 9.0 or 9.0+PTX.")
        number = match[1] + match[2]
        # Container images set one list for every package, with GPUs that are too old for this one.
        if int(number) >= OLDEST_GPU:
            targets += [f"{number}-real"] + ([f"{number}-virtual"] if match[3] else [])
    if not targets:
        sys.exit(f"TORCH_CUDA_ARCH_LIST is '{wanted}', but Crossdock needs 8.0 or newer.")
    return ";".join(dict.fromkeys(targets))


def installed_nvcc(cuda: str) -> str | None:
    """The machine's nvcc, if it is new enough and has PyTorch's major version of CUDA."""
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which("nvcc", path=f"{home}/bin" if home else None)
    report = subprocess.check_output([nvcc, "--version"], text=True) if nvcc else ""
    release = re.search(r"release (\d+)\.(\d+)", report)
    fits = release and release[1] == cuda.split(".")[0] and (int(release[1]), int(release[2])) >= OLDEST_NVCC
    return nvcc if fits else None


def compiler_packages(cuda: str | None) -> list[str]:
    """What pip must fetch for the build where the machine has no nvcc that fits."""
    if cuda is None or installed_nvcc(cuda):
        return []
    major, oldest = int(cuda.split(".")[0]), ".".join(map(str, OLDEST_NVCC))
    return [f"cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={major}.*,>={oldest}"]


def find_nvcc(cuda: str) -> str:
    if nvcc := installed_nvcc(cuda):
        return nvcc
    for package in metadata.distributions(name="nvidia-cuda-nvcc"):
        return next(str(file.locate()) for file in package.files or [] if file.name == "nvcc")
    sys.exit("No nvcc of CUDA 13.4 or newer was found: set CUDA_HOME, or build without --no-build-isolation.")


class BuildWithCMake(build_ext):
    def run(self) -> None:
        package = ROOT / "python/crossdock" if self.inplace else Path(self.build_lib, "crossdock")
        build = ROOT / "build" / f"{sys.implementation.cache_tag}-torch-{TORCH['version']}"
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "Python_EXECUTABLE": sys.executable,
            "CROSSDOCK_TORCH_DIR": TORCH["dir"],
        }
        if TORCH["cuda"]:
            options["CROSSDOCK_ARCHITECTURES"] = architectures(TORCH)
            options["CMAKE_CUDA_COMPILER"] = find_nvcc(TORCH["cuda"])
        defines = [f"-D{name}={value}" for name, value in options.items()]
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        # The cache would name the tools of pip's last build environment, which is gone.
        (build / "CMakeCache.txt").unlink(missing_ok=True)
        subprocess.check_call(["cmake", "-G", "Ninja", "-S", ROOT, "-B", build, *defines])
        subprocess.check_call(["cmake", "--build", build, "--parallel", jobs])
        subprocess.check_call(["cmake", "--install", build, "--strip", "--prefix", package])
        if not self.inplace:
            Path(self.build_lib, "crossdock.pth").write_text(START_UP_LINE)
        (package / "_built_for.py").write_text(
            f"TORCH = {TORCH['version']!r}\nCUDA = {TORCH['cuda']!r}\n"
            f"ARCHITECTURES = {options.get('CROSSDOCK_ARCHITECTURES', '')!r}\n"
        )


TORCH = find_torch()
setup(
    ext_modules=[Extension("crossdock._native", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
    setup_requires=compiler_packages(TORCH["cuda"]),
)
