"""Ties a backend of Crossdock's to the life of another backend's group."""

import inspect

import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from crossdock import _native


class _Ranks(dict[int, int]):
    """PyTorch has no hook for a group's end, but it drops the group's table of ranks then."""

    backend: _native.Backend

    def __del__(self) -> None:
        frame = inspect.currentframe()
        if frame and frame.f_back and frame.f_back.f_code.co_name == "_abort_process_group":
            self.backend.abort()
        self.backend.shutdown()


def attach(group: dist.ProcessGroup, backend: _native.Backend) -> None:
    ranks = _Ranks(_world.pg_group_ranks[group])
    ranks.backend = backend
    _world.pg_group_ranks[group] = ranks


def of(group: dist.ProcessGroup) -> _native.Backend | None:
    ranks = _world.pg_group_ranks.get(group)
    return ranks.backend if isinstance(ranks, _Ranks) else None
