"""Registers the backend's name at every `import torch`, and the hook for CROSSDOCK_REPLACE if that is set.

It stands outside the package so that a program that never makes a group loads nothing else, and
so that a build for another PyTorch cannot break `import torch`.
"""

import functools
import os
import sys
from typing import Any


def _create(arguments: Any, options: Any) -> Any:
    from crossdock._group import create

    # PyTorch does not say whether other backends share the group, or its device; only its own variables do.
    caller = sys._getframe(1).f_locals
    return create(arguments, options, str(caller.get("backend", "")), caller.get("device_id"))


@functools.cache
def _intercept_new_groups() -> None:
    """Every group but a split is made by this one function, also where nccl and gloo are not plugins."""
    from torch.distributed import distributed_c10d as c10d

    original = c10d._new_process_group_helper

    @functools.wraps(original)
    def intercepted(*arguments: Any, **keywords: Any) -> Any:
        from crossdock._replace import make_group

        return make_group(original, *arguments, **keywords)

    c10d._new_process_group_helper = intercepted


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available():
        return
    if "crossdock" not in dist.Backend.backend_list:
        dist.Backend.register_backend("crossdock", _create, extended_api=True, devices=["cpu", "cuda"])
    if os.environ.get("CROSSDOCK_REPLACE"):
        _intercept_new_groups()
