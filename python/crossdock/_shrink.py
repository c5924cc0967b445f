"""dist.shrink_group, whose result PyTorch registers for one device only, under another backend's name."""

import functools
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from crossdock import _native


@functools.cache
def _intercept_shrunken_groups() -> None:
    original = c10d._create_shrunk_process_group

    @functools.wraps(original)
    def intercepted(backend: Any, remaining_ranks: list[int], *rest: Any) -> dist.ProcessGroup:
        theirs = original(backend, remaining_ranks, *rest)
        if not isinstance(backend, _native.Backend):
            return theirs
        # PyTorch takes the excluded ranks for global ones here, and keeps a default group's old numbers.
        remaining_ranks[:] = backend.options.global_ranks_in_group
        ours = _native.make_process_group(theirs.get_group_store(), backend)
        ours.bound_device_id = theirs.bound_device_id
        ours._set_group_name(theirs.group_name)
        ours._set_group_desc(theirs.group_desc)
        c10d._world.pg_backend_config.pop(theirs, None)
        return ours

    c10d._create_shrunk_process_group = intercepted  # type: ignore[assignment]


def supports_shrinking(_backend: _native.Backend) -> bool:
    """shrink_group asks this first, so PyTorch stays untouched in programs that never shrink."""
    _intercept_shrunken_groups()
    return True
