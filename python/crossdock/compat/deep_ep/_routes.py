"""DeepEP's layouts, as routings of Crossdock's. Only ids, weights and scales are touched here."""

import functools
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import AllgatherOptions

from crossdock import _native
from crossdock._capture import Vintage
from crossdock._operators import Experts, ScaleFormat, Tokens, check_num_experts, start_dispatch
from crossdock.compat.deep_ep.utils import EventHandle

Value = TypeVar("Value")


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
        self.seat_each = Experts(backend.id, self.ranks, experts, self.held, experts, 0)
        self.one_seat = Experts(backend.id, self.ranks, experts, 1, self.ranks, experts)

    def count(self, ids: Tensor) -> list[Tensor]:
        """This rank's tokens for each rank and for each expert, and which go to which rank."""
        return _native.count_ids(ids, self.experts, self.ranks)

    def census(self, per_rank: Tensor, per_expert: Tensor) -> tuple[Tensor, list[int]]:
        """On the host: what each rank sends to each, and what this rank's experts get. Collective."""
        mine = torch.cat([per_rank, per_expert]).int()
        everyone = mine.new_empty(self.ranks, len(mine))
        options = AllgatherOptions()
        options.asyncOp = False
        self.backend.allgather([everyone.unbind()], [mine], options)
        everyone = everyone.cpu()
        # A failure on a GPU leaves negative counts, and its cause with the group.
        if everyone.min().item() < 0:
            self.backend.check()
        first = self.ranks + self.first
        return everyone[:, : self.ranks], everyone[:, first : first + self.held].sum(0).tolist()


@functools.cache
def _seats(experts: int, ranks: int, device: torch.device) -> Tensor:
    """A placement with one seat for each rank, as in algorithms/counting.h."""
    firsts = [_native.first_expert(experts, ranks, rank) for rank in range(ranks + 1)]
    holders = [rank for rank in range(ranks) for _ in range(firsts[rank], firsts[rank + 1])]
    with torch.inference_mode(False):
        return torch.tensor(
            [*range(experts + 1, 2 * experts + 2), *holders], dtype=torch.int32, device=device
        )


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

    made: EventHandle | None = None  # if that was on another stream

    def __init__(self, blocks: Blocks, top_k: int, results: Any) -> None:
        self.blocks, self.top_k = blocks, top_k
        self.offsets: Tensor = results[3]
        self.counts: Tensor = results[4]
        self.routing: list[Tensor] = list(results[5:8])
        self.tensors = [self.offsets, self.counts, *self.routing]
        self.vintage = Vintage(self.counts)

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

    @classmethod
    def dispatch(
        cls,
        blocks: Blocks,
        x: Tokens,
        ids: Tensor,
        weights: Tensor | None,
        *,
        capacity: int | None,
        align: int = 1,
        per_expert: bool = False,
        format: int = ScaleFormat.GIVEN,
        column_major: bool = False,
    ) -> tuple[Tokens, Tensor | None, "RowPerExpert"]:
        data, scales = _split(x)
        experts = blocks.seat_each
        column_major = column_major and (scales is not None or format != ScaleFormat.GIVEN)
        inputs = data, _float32(weights), ids, scales, None, experts, capacity, align, per_expert, format
        results = start_dispatch((*inputs, column_major, False, False), False, traced=True)
        return _paired(*results[:2]), results[2], cls(blocks, ids.shape[1], results)

    def expert_counts(self) -> Tensor:
        return self.counts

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
    """A placement in which all experts of a rank share one seat. Ids and weights travel as scales do."""

    _labels: Tensor  # int32: each row's global ids, and perhaps its weights

    @classmethod
    def dispatch(
        cls,
        blocks: Blocks,
        x: Tokens,
        ids: Tensor,
        weights: Tensor | None,
        capacity: int,
        column_major: bool = False,
    ) -> tuple[Tokens, "RowPerRank"]:
        data, scales = _split(x)
        if scales is not None and scales.element_size() != 4:
            raise TypeError(f"scales must be float32 or packed in int32, not {scales.dtype}")
        if weights is not None and weights.shape != ids.shape:
            raise ValueError(f"topk_weights must have the shape {list(ids.shape)}, not {list(weights.shape)}")
        if ids.dim() != 2 or len(ids) != len(data):
            raise ValueError(f"topk_idx must have the shape [{len(data)}, k], not {list(ids.shape)}")
        parts = [scales, ids.int(), _float32(weights)]
        extras = torch.cat([part.view(torch.int32) for part in parts if part is not None], 1)
        experts = blocks.one_seat
        column_major = column_major and scales is not None
        inputs = data, None, ids, extras, _seats(blocks.experts, blocks.ranks, ids.device), experts, capacity
        options = 1, False, ScaleFormat.GIVEN, column_major, False, False
        results = start_dispatch((*inputs, *options), False, once=True)
        route = cls(blocks, ids.shape[1], results)
        route._labels = results[1]
        route.tensors.append(results[1])
        if scales is not None:
            row_scales, route._labels = results[1].tensor_split([scales.shape[1]], 1)
            scales = (row_scales if column_major else row_scales.contiguous()).view(scales.dtype)
        return _paired(results[0], scales), route

    def ids_and_weights(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """[rows, k]: local ids, with -1 and no weight for other ranks' experts."""
        return _native.localise_ids(
            self._labels, self.counts, self.blocks.first, self.blocks.held, self.top_k, dtype == torch.int64
        )

    def expert_counts(self) -> Tensor:
        return _native.count_ids(self.ids_and_weights(torch.int32)[0], self.blocks.held, 1)[1]

    def weights_of_rows(self, weights: Tensor) -> Tensor:
        weights = weights.float()
        of_rows = self.again((weights[:, :0], weights))[1]
        return of_rows.masked_fill_(self.ids_and_weights(torch.int32)[0] < 0, 0)

    def combine(self, y: Tensor, weights: Tensor | None, bias: Any) -> tuple[Tensor, Tensor | None]:
        return self._sum(y, bias=bias)[0], None if weights is None else self._sum(weights.float())[0]
