"""What is installed. A build for another PyTorch never gets here: `import crossdock` refuses it."""

import platform
from importlib import metadata

import torch
import torch.distributed as dist

from crossdock import _built_for, _nccl
from crossdock.doctor.report import Finding


def examine() -> list[Finding]:
    ours = next((package.version for package in metadata.distributions(name="crossdock")), "from a checkout")
    running = f"PyTorch {torch.__version__}, CUDA {torch.version.cuda}, Python {platform.python_version()}"
    built = f"PyTorch {_built_for.TORCH} and GPU architectures {_built_for.ARCHITECTURES or 'none'}"
    nccl = _nccl._loaded_version() if dist.is_nccl_available() else None
    return [
        Finding("ok", "host", platform.node()),
        Finding("ok", "versions", running),
        Finding("ok", "versions", f"Crossdock {ours}, built for {built}"),
        Finding("ok", "versions", f"NCCL {'.'.join(map(str, nccl))}" if nccl else "no NCCL; it is optional"),
    ]
