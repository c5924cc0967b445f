"""CROSSDOCK_REPLACE: groups that ask for another backend run on Crossdock, under the name they asked for."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from crossdock._group import Options

REPLACEABLE = ("nccl", "gloo")


def _replaced_names() -> tuple[str, ...]:
    names = os.environ.get("CROSSDOCK_REPLACE", "").lower().replace(",", " ").split()
    for name in names:
        if name not in (*REPLACEABLE, "deep_ep"):
            raise ValueError(f"CROSSDOCK_REPLACE may list {', '.join(REPLACEABLE)} and deep_ep, not '{name}'")
    return tuple(name for name in REPLACEABLE if name in names)


@functools.cache
def _announce_once(names: tuple[str, ...]) -> None:
    sys.stderr.write(f"crossdock: running in place of {' and '.join(names)}, as CROSSDOCK_REPLACE asks\n")


def make_group(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Calls `original`, PyTorch's _new_process_group_helper, with crossdock for each replaced name."""
    replaced = _replaced_names()
    call = inspect.signature(original).bind(*arguments, **keywords).arguments
    asked = call["backend"]
    config = dist.BackendConfig(asked)
    by_device = config.get_device_backend_map()
    if not any(name in replaced for name in by_device.values()):
        return original(**call)

    by_device = {device: "crossdock" if name in replaced else name for device, name in by_device.items()}
    if set(by_device.values()) == {"crossdock"}:
        # The plain name serves both devices, so objects stay off the GPU even under "nccl".
        call["backend"] = "crossdock"
        if not isinstance(call.get("backend_options"), Options):
            call["backend_options"] = None
    else:
        call["backend"] = ",".join(f"{device}:{name}" for device, name in by_device.items())
    group, store = original(**call)

    if group in _world.pg_map:
        # get_backend and get_backend_config read these, and new groups and splits inherit from them.
        _world.pg_map[group] = (asked, store)
        _world.pg_backend_config[group] = str(config)
        if by_device.get("cuda") == "crossdock":
            # Older PyTorch leaves a mixed group without a default, and then warns when it is destroyed.
            group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    if (dist.get_rank() if dist.is_initialized() else call["group_rank"]) == 0:
        _announce_once(replaced)
    return group, store
