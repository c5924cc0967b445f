"""Dispatch and combine, as users call them."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor

from crossdock import _native, _operators
from crossdock._capture import is_capturing
from crossdock._group import backend_beside
from crossdock._operators import Dispatched, Experts, ScaleFormat, Tokens, check_num_experts, is_watched
from crossdock._pending import Pending
from crossdock._placement import Placement, seat
from crossdock._routed import Form, Routed
from crossdock._ties import tie

SCALE_FORMATS = {format.name.lower(): int(format) for format in ScaleFormat if format != ScaleFormat.GIVEN}
NOT_QUANTIZED = int(ScaleFormat.GIVEN)


def _tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    return value


def _whole(name: str, value: Any) -> int:
    if isinstance(value, int | torch.SymInt):
        return value  # type: ignore[return-value]
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, not {type(value).__name__}") from None


def _as_float32(name: str, weights: Tensor | None) -> Tensor | None:
    if weights is None or not _tensor(name, weights).is_floating_point():
        return weights
    return weights.float()


def _needs_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def _scale_format(quantize: str | None, scale_format: str) -> int:
    if quantize is not None and str(quantize).strip().lower() != "fp8":
        raise ValueError(f"quantize must be 'fp8' or None, not {quantize!r}")
    name = str(scale_format).strip().lower()
    if name not in SCALE_FORMATS:
        raise ValueError(f"scale_format must be one of {', '.join(SCALE_FORMATS)}, not {scale_format!r}")
    if quantize is None and name != "float32":
        raise ValueError("scale_format is for quantize='fp8'")
    return NOT_QUANTIZED if quantize is None else SCALE_FORMATS[name]


def _conclude(finish: Callable[[], Any], work: dist.Work | None, async_op: bool) -> Any:
    return Pending(finish, work) if async_op else finish()


def _dispatch_by_cheapest_way(
    inputs: Sequence[Any], needs_grad: bool, async_op: bool
) -> tuple[Callable[[], Sequence[Any]], dist.Work | None]:
    """What gives the operator's results once the Work, if there is one, has ended."""
    if is_watched(*inputs[:4]):
        results = torch.ops.crossdock.dispatch(*inputs)
        return lambda: results, None
    *native, work = _native.dispatch(*inputs, bool(async_op))
    results = _operators.as_outputs(inputs, native, with_empties=False)
    if not needs_grad:
        return lambda: results, work

    def keep(ctx: Any) -> tuple[Any, ...]:
        _operators.keep_for_dispatch(ctx, inputs, results)
        return *results[:2], inputs[0].new_empty(0, dtype=torch.float32)

    finish = tie((inputs[0], inputs[1], None), keep, _operators.gradients_of_dispatch, async_op)
    return lambda: finish() + results[3:], work


class ExpertParallel:
    """Sends tokens to the ranks that hold their experts, and brings the results back.

    Every rank of the group must make the same calls in the same order, backward passes included.
    """

    local_experts: Sequence[int]

    def __init__(
        self, num_experts: int, group: dist.ProcessGroup | None = None, *, placement: Placement | None = None
    ) -> None:
        self.num_experts = _whole("num_experts", num_experts)
        check_num_experts(self.num_experts)
        self.group = group
        self._backend = backend_beside(group)
        # Graphs go on reading these after the placement has changed.
        self._captured_replicas: set[Tensor] = set()
        self.place(placement)

    def __deepcopy__(self, memo: dict[int, object]) -> "ExpertParallel":
        """A copy of a model shares the group."""
        return copy.copy(self)

    def place(self, placement: Placement | None) -> None:
        """Gives each expert's rank in the group, or its ranks, for later dispatches. It moves no weights.

        With None they lie in consecutive blocks, and the first `num_experts % ranks` ranks hold one more.
        """
        rank, ranks = self._backend.rank(), self._backend.size()
        if placement is None:
            self.local_experts = range(
                *(_native.first_expert(self.num_experts, ranks, r) for r in (rank, rank + 1))
            )
            seats, mark, self._replicas = self.num_experts, 0, {}
        else:
            seating = seat(placement, self.num_experts, ranks)
            self.local_experts, seats, mark = seating.experts_of_rank[rank], seating.seats, seating.hash
            table = torch.tensor(seating.replicas, dtype=torch.int32, device="cpu")
            self._replicas = {table.device: table}
        self._experts = Experts(
            self._backend.id, ranks, self.num_experts, len(self.local_experts), seats, mark
        )

    def _replicas_beside(self, rows: Tensor) -> Tensor | None:
        if not self._replicas:
            return None
        device = rows.device
        if device not in self._replicas:
            if is_capturing(rows):
                raise RuntimeError("a new placement needs one dispatch outside a CUDA graph before a capture")
            self._replicas[device] = self._replicas[torch.device("cpu")].to(device)
        if is_capturing(rows):
            self._captured_replicas.add(self._replicas[device])
        return self._replicas[device]

    def max_rows(self, max_tokens: int, top_k: int, *, align: int = 1, per_expert: bool = False) -> int:
        """A capacity that always suffices, if no rank has more tokens and no token names an expert twice."""
        if min(_whole("max_tokens", max_tokens) + 1, _whole("top_k", top_k), _whole("align", align)) < 1:
            raise ValueError("max_tokens must be 0 or more, and top_k and align 1 or more")
        held = 1 if per_expert else self._experts.held
        return _operators.worst_case(self._experts.ranks * max_tokens, top_k, held, align)

    def load(self, counts: Tensor) -> Tensor:
        """Each expert's rows on all ranks, from `routed.counts` or a sum of those. Collective."""
        if _tensor("counts", counts).shape != (self._experts.held,):
            raise ValueError(f"counts must have the shape [{self._experts.held}], not {list(counts.shape)}")
        total = counts.new_zeros(self.num_experts, dtype=torch.promote_types(counts.dtype, torch.int64))
        total[list(self.local_experts)] = counts.to(total.dtype)
        self._backend.allreduce([total], dist.AllreduceOptions()).wait()
        return total

    @overload
    def dispatch(
        self,
        x: Tokens,
        topk_ids: Tensor,
        topk_weights: Tensor | None = ...,
        *,
        async_op: Literal[True],
        **options: Any,
    ) -> Pending[Routed]: ...

    @overload
    def dispatch(
        self,
        x: Tokens,
        topk_ids: Tensor,
        topk_weights: Tensor | None = ...,
        *,
        async_op: Literal[False] = ...,
        **options: Any,
    ) -> Routed: ...

    def dispatch(  # type: ignore[misc]
        self,
        x: Tokens,
        topk_ids: Tensor,
        topk_weights: Tensor | None = None,
        *,
        capacity: int | None = None,
        align: int = 1,
        per_expert: bool = False,
        quantize: str | None = None,
        scale_format: str = "float32",
        column_major_scales: bool = False,
        async_op: bool = False,
    ) -> Any:
        """Takes x as [tokens, hidden] or as (data, scales), and ids and weights as [tokens, k].

        An id of -1 selects nothing. With `capacity`, the rows have that number, in all or `per_expert`,
        and the host does not wait.
        """
        scales = None
        if isinstance(x, tuple | list) and len(x) == 2:
            x, scales = x[0], _tensor("the scales", x[1])
        rows = _tensor("x", x)
        weights = _as_float32("topk_weights", topk_weights)
        format = _scale_format(quantize, scale_format)
        needs = scales is None and _needs_grad(rows), _needs_grad(weights)
        room = None if capacity is None else _whole("capacity", capacity)
        inputs = (
            *(rows if scales is None else rows.detach(), weights, _tensor("topk_ids", topk_ids)),
            *(None if scales is None else scales.detach(), self._replicas_beside(rows), self._experts),
            *(room, _whole("align", align), bool(per_expert), format, bool(column_major_scales), *needs),
        )
        results, work = _dispatch_by_cheapest_way(inputs, needs[0] or needs[1], async_op)
        form = Form(
            tokens=topk_ids.shape[0],
            origin=self._origin(),
            experts_and_rows=(self._experts.held, room) if per_expert and room is not None else None,
            weights_dtype=None if topk_weights is None else topk_weights.dtype,
            quantized=format != NOT_QUANTIZED,
            has_scales=format != NOT_QUANTIZED or scales is not None,
        )
        return _conclude(lambda: Routed(Dispatched(*results()), form), work, async_op)

    def _origin(self) -> tuple[int, int]:
        return self._experts.group, self.num_experts

    @overload
    def combine(
        self, y: Tensor, routed: Routed, *, weights: Tensor | None, async_op: Literal[True]
    ) -> Pending[Tensor]: ...

    @overload
    def combine(
        self, y: Tensor, routed: Routed, *, weights: Tensor | None, async_op: Literal[False] = ...
    ) -> Tensor: ...

    def combine(self, y: Tensor, routed: Routed, *, weights: Tensor | None, async_op: bool = False) -> Any:
        """Returns, for each token, the sum of its rows of y, each times its weight if there are any."""
        if not isinstance(routed, Routed):
            raise TypeError(f"routed must be the result of dispatch, not {type(routed).__name__}")
        if routed._form.origin != self._origin():
            raise ValueError("routed comes from a dispatch on another group or with another num_experts")
        y, weights = _tensor("y", y), _as_float32("weights", weights)
        if shape := routed._form.experts_and_rows:
            y, weights = (
                _flat("y", y, shape, 3),
                None if weights is None else _flat("weights", weights, shape, 2),
            )
        needs_grad = _needs_grad(y) or _needs_grad(weights) or _needs_grad(routed._link)
        inputs = (y, weights, routed._link, *routed._routing, routed._form.tokens, needs_grad)
        if is_watched(y, weights):
            out = torch.ops.crossdock.combine(*inputs)
            return _conclude(lambda: out, None, async_op)
        out, _, work = _native.combine(routed._routing, y, weights, needs_grad, bool(async_op))
        if not needs_grad:
            return _conclude(lambda: out, work, async_op)

        def keep(ctx: Any) -> Any:
            _operators.keep_for_combine(ctx, inputs, out)
            return out

        finish = tie((y, weights, routed._link), keep, _operators.gradients_of_combine, async_op)
        return _conclude(finish, work, async_op)


def _flat(name: str, tensor: Tensor, experts_and_rows: tuple[int, int], dimensions: int) -> Tensor:
    if tensor.dim() != dimensions or tensor.shape[:2] != experts_and_rows:
        raise ValueError(
            f"{name} must have {dimensions} dimensions and begin with {list(experts_and_rows)}, like "
            f"the rows of each expert, not {list(tensor.shape)}"
        )
    return tensor.flatten(0, 1)
