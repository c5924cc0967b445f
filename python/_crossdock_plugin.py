"""Registers the backend's name at every `import torch`.

It stands outside the package so that a program that never makes a group loads nothing else, and
so that a build for another PyTorch cannot break `import torch`.
"""

import sys
from typing import Any


def _create(arguments: Any, options: Any) -> Any:
    from crossdock._group import create

    # PyTorch does not say whether other backends share the group, or its device; only its own variables do.
    caller = sys._getframe(1).f_locals
    return create(arguments, options, str(caller.get("backend", "")), caller.get("device_id"))


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and "crossdock" not in dist.Backend.backend_list:
        dist.Backend.register_backend("crossdock", _create, extended_api=True, devices=["cpu", "cuda"])
