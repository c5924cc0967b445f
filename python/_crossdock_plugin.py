"""Registers the backend's name at every `import torch`, and the hooks for CROSSDOCK_REPLACE if that is set.

It stands outside the package so that a program that never makes a group loads nothing else, and
so that a build for another PyTorch cannot break `import torch`.
"""

import functools
import importlib
import os
import sys
from importlib.machinery import ModuleSpec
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


class _DeepEP:
    """A finder and loader that gives crossdock.compat.deep_ep's modules DeepEP's names."""

    @classmethod
    def find_spec(cls, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, cls) if name in ("deep_ep", "deep_ep.utils", "deep_ep.utils.event") else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(_spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: Any) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"crossdock.compat.{module.__name__}")


def answer_to_deep_ep() -> None:
    """crossdock.pth calls this too, for programs that import deep_ep before torch."""
    if "deep_ep" in os.environ.get("CROSSDOCK_REPLACE", "").lower() and _DeepEP not in sys.meta_path:
        sys.meta_path.insert(0, _DeepEP)


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available():
        return
    if "crossdock" not in dist.Backend.backend_list:
        dist.Backend.register_backend("crossdock", _create, extended_api=True, devices=["cpu", "cuda"])
    if os.environ.get("CROSSDOCK_REPLACE"):
        _intercept_new_groups()
        answer_to_deep_ep()
