"""DeepEP's layouts, as routings of Crossdock's. Only ids, weights and scales are touched here."""

import functools
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from crossdock import _native
from crossdock._capture import Vintage
from crossdock._operators import ScaleFormat, Tokens, check_num_experts
from crossdock.compat.deep_ep.utils import EventHandle

Value = TypeVar("Value")
Kind = TypeVar("Kind", bound="Route")


def _split(x: Tokens) -> tuple[Tensor, Tensor | None]:
    return (x[0], x[1]) if isinstance(x, tuple | list) else (x, None)


def _paired(rows: Tensor, scales: Tensor | None) -> Tokens:
    return rows if scales is None else (rows, scales)


def _float32(weights: Tensor | None) -> Tensor | None:
    return None if weights is None else weights.float()


class Blocks:
    """Experts in consecutive blocks, on a group."""

    def __init__(self, backend: _native.Backend, experts: int) -> None:
        check_num_experts(experts)
        self.backend, self.experts, self.ranks = backend, experts, backend.size()
        self.first, end = (_native.first_expert(experts, self.ranks, backend.rank() + i) for i in (0, 1))
        self.held = end - self.first
        self.native = backend.id, experts, self.held

    def count(self, ids: Tensor) -> list[Tensor]:
        """This rank's tokens for each rank and for each expert, and which go to which rank."""
        return _native.count_ids(ids, self.experts, self.ranks)


class Origins(NamedTuple):
    """For each entry of a plan: one for each row, by source rank, token and top-k slot, and then spares."""

    is_used: Tensor
    rank: Tensor
    token: Tensor
    row: Tensor
    slot: Tensor
    arrivals: Tensor  # tokens up to and including this entry's
    arrivals_by_rank: Tensor  # tokens up to and including each source rank's


class Route:
    """What a handle holds."""

    by_rank: bool
    made: EventHandle | None = None  # if that was on another stream

    def __init__(self, blocks: Blocks, top_k: int, rows: int, results: list[Any]) -> None:
        self.blocks, self.top_k, self.rows = blocks, top_k, rows
        self.offsets: Tensor = results[0]
        self.counts: Tensor = results[1]
        self.routing: list[Tensor] = results[2]
        self.counts_on_host: list[int] = results[3]  # none with a capacity
        self.tensors = [self.offsets, self.counts, *self.routing]
        self.vintage = Vintage(self.counts)

    @classmethod
    def dispatch(
        cls: type[Kind],
        blocks: Blocks,
        x: Tokens,
        ids: Tensor,
        weights: Tensor | None,
        capacity: int | None,
        *,
        align: int = 1,
        per_expert: bool = False,
        format: int = ScaleFormat.GIVEN,
        column_major: bool = False,
    ) -> tuple[Tokens, Tensor | None, Tensor | None, Kind]:
        """The rows, their ids if they are by rank, their weights, and the route."""
        data, scales = _split(x)
        column_major = column_major and (scales is not None or format != ScaleFormat.GIVEN)
        options = capacity, align, per_expert, format, column_major, cls.by_rank
        rows, scales, row_ids, weights, *results = _native.dispatch_traced(
            data, scales, ids, _float32(weights), blocks.native, *options
        )
        return _paired(rows, scales), row_ids, weights, cls(blocks, ids.shape[1], rows.shape[0], results)

    def await_plan(self) -> None:
        if self.made is not None and not self.vintage.is_replayed():
            self.made.current_stream_wait()

    def origins(self) -> Origins:
        self.await_plan()
        firsts, rows, tokens, slots = _native.origins(self.routing)
        entries = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        is_used = entries < firsts[-1]
        ranks = torch.searchsorted(firsts[1:], entries, right=True)
        is_new = is_used & ((entries == 0) | (ranks != ranks.roll(1)) | (tokens != tokens.roll(1)))
        arrivals = torch.cat([firsts[:1], is_new.cumsum(0, dtype=torch.int32)])
        rows = rows.where(is_used, 0).long()
        slots = slots[rows].where(is_used, 0).long()
        by_rank = arrivals[firsts[1:].clamp(0, len(rows))]
        return Origins(is_used, ranks, tokens, rows, slots, arrivals[1:], by_rank)

    def again(self, x: Tokens, column_major: bool = False) -> Tokens:
        data, scales = _split(x)
        by_column = column_major and scales is not None
        return _paired(
            *_native.dispatch_again(self.routing, data, scales, ScaleFormat.GIVEN, by_column, False)[:2]
        )

    def _sum(
        self, y: Tensor, weights: Any = None, values: Any = None, bias: Any = None, out: Any = None
    ) -> Any:
        biases = (
            [] if bias is None else [bias] if isinstance(bias, Tensor) else [b for b in bias if b is not None]
        )
        return _native.sum(self.routing, y, weights, _float32(values), biases, out)[:2]


class Derived(functools.cached_property[Value]):
    """A handle's property that follows from its route. It is kept, unless replays would leave it stale."""

    def __get__(self, handle: Any, owner: Any = None) -> Value:  # type: ignore[override]
        if handle is not None and handle.route.vintage.is_replayed():
            return self.func(handle)
        kept: Value = super().__get__(handle, owner)
        return kept


class RowPerExpert(Route):
    """Crossdock's own layout."""

    by_rank = False

    def weights_of_rows(self, weights: Tensor) -> Tensor:
        return _native.weights_of_rows(self.routing, weights.float())

    def combine(self, y: Tensor, weights: Tensor | None, bias: Any) -> tuple[Tensor, Tensor | None]:
        out, returned = self._sum(y, values=weights, bias=bias)
        return out, returned

    def combine_weighted(self, y: Tensor, weights: Tensor, out: Tensor | None) -> Tensor:
        """The weights are at the tokens' owners, but partial sums are made at the experts."""
        result: Tensor = self._sum(y.flatten(0, 1), weights=self.weights_of_rows(weights), out=out)[0]
        return result


class RowPerRank(Route):
    """One row for each token and rank, with the ids and weights of all its slots."""

    by_rank = True

    def combine(self, y: Tensor, weights: Tensor | None, bias: Any) -> tuple[Tensor, Tensor | None]:
        return self._sum(y, bias=bias)[0], None if weights is None else self._sum(weights.float())[0]
