"""Ties a backend of Crossdock's to the life of another backend's group."""

import sys
from collections.abc import Callable
from types import FrameType

import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from crossdock import _native

# Freeing a window waits for the GPU, where the kernels of groups that have yet to be aborted may be stuck.
_aborted: list[_native.Backend] = []


class _Ranks(dict[int, int]):
    """PyTorch has no hook for a group's end, but it drops the group's table of ranks then."""

    backend: _native.Backend

    def __del__(self, frame: Callable[[], FrameType] = sys._getframe) -> None:
        caller = frame().f_back
        if caller is not None and caller.f_code.co_name == "_abort_process_group":
            self.backend.abort()
            _aborted.append(self.backend)
        else:
            self.backend.shutdown()


def attach(group: dist.ProcessGroup, backend: _native.Backend) -> None:
    while _aborted:
        _aborted.pop().shutdown()
    ranks = _Ranks(_world.pg_group_ranks[group])
    ranks.backend = backend
    _world.pg_group_ranks[group] = ranks


def of(group: dist.ProcessGroup) -> _native.Backend | None:
    ranks = _world.pg_group_ranks.get(group)
    return ranks.backend if isinstance(ranks, _Ranks) else None
