"""A user's map from experts to ranks, in the form that the kernels take."""

import itertools
import operator
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from crossdock import _native

Placement = Sequence[int | Iterable[int]] | Mapping[int, int | Iterable[int]] | Tensor


@dataclass
class Seating:
    """Every rank has as many seats as the fullest, and each copy of an expert takes one."""

    experts_of_rank: list[list[int]]
    seats: int
    replicas: list[int]  # as in algorithms/counting.h

    @property
    def hash(self) -> int:
        return zlib.crc32(repr(self.experts_of_rank).encode()) + 1


def _holders(expert: int, entry: Any, ranks: int) -> list[int]:
    entry = entry.tolist() if hasattr(entry, "tolist") else entry
    try:
        holders = sorted(
            {operator.index(rank) for rank in (entry if isinstance(entry, Iterable) else [entry])}
        )
    except TypeError:
        raise TypeError(f"placement[{expert}] must be a rank or several, not {entry!r}") from None
    if not holders or holders[0] < 0 or holders[-1] >= ranks:
        raise ValueError(
            f"placement[{expert}] must have ranks of the group, from 0 to {ranks - 1}, not {entry!r}"
        )
    return holders


def seat(placement: Placement, experts: int, ranks: int) -> Seating:
    if len(placement) != experts or (
        isinstance(placement, Mapping) and set(placement) != set(range(experts))
    ):
        raise ValueError(f"placement must have an entry for each of the experts 0 to {experts - 1}")
    holders = [_holders(expert, placement[expert], ranks) for expert in range(experts)]
    experts_of_rank: list[list[int]] = [[] for _ in range(ranks)]
    places = []
    for expert, its_ranks in enumerate(holders):
        for rank in its_ranks:
            places.append((rank, len(experts_of_rank[rank])))
            experts_of_rank[rank].append(expert)
    each = max(map(len, experts_of_rank))
    if each * ranks > _native.MAX_EXPERTS:
        raise ValueError(
            f"the fullest rank's {each} experts, times {ranks} ranks, exceed {_native.MAX_EXPERTS}"
        )
    starts = itertools.accumulate(map(len, holders), initial=experts + 1)
    return Seating(experts_of_rank, each * ranks, [*starts, *(rank * each + place for rank, place in places)])
