"""Dispatch, combine and their backward passes as torch.library operators, with fake kernels and gradients.

A routing is three tensors: a header on the host, and the plan's halves on the device. An operator gives an
empty tensor for a result that there is not.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from crossdock import _native

BLOCK = 128  # channels that share a scale

_PLAIN = {Tensor, type(None)}

Tokens = Tensor | tuple[Tensor, Tensor]


class ScaleFormat(IntEnum):
    GIVEN = 0
    FLOAT32 = 1
    POWER_OF_TWO = 2
    UE8M0 = 3


class Experts(NamedTuple):
    """Who holds which, as in backend/dispatching.h."""

    group: int
    ranks: int
    total: int
    held: int
    seats: int
    hash: int


def check_num_experts(count: int) -> None:
    if not 1 <= count <= _native.MAX_EXPERTS:
        raise ValueError(f"num_experts must be from 1 to {_native.MAX_EXPERTS}, not {count}")


def worst_case(tokens: int, top_k: int, experts: int, align: int) -> int:
    """The most rows that `tokens` in all can make at a rank's experts, padding included."""
    return (tokens * min(top_k, experts) + experts * (align - 1)) // align * align


class Dispatched(NamedTuple):
    x: Tensor  # with a quantizer, a stand-in that takes no memory
    weights: Tensor
    # Combine takes it as an input, so that both backward passes run even on a rank whose y ignores its rows.
    link: Tensor
    data: Tensor
    scales: Tensor
    offsets: Tensor
    counts: Tensor
    header: Tensor
    sent: Tensor
    received: Tensor


_library = torch.library.Library("crossdock", "DEF")
_library.define(
    "dispatch(Tensor x, Tensor? weights, Tensor ids, Tensor? scales, Tensor? replicas, int[] experts, "
    "SymInt? capacity, int align, bool per_expert, int format, bool column_major, bool x_needs_grad, "
    f"bool weights_need_grad) -> ({', '.join(['Tensor'] * len(Dispatched._fields))})"
)
_library.define(
    "combine(Tensor y, Tensor? weights, Tensor? link, Tensor header, Tensor sent, Tensor received, "
    "SymInt tokens, bool needs_grad) -> Tensor"
)
_library.define(
    "dispatch_backward(Tensor[] routing, Tensor rows, Tensor? weights, SymInt tokens, int top_k) "
    "-> (Tensor, Tensor)"
)
_library.define(
    "combine_backward(Tensor[] routing, Tensor gradient, Tensor? weights, Tensor? y, SymInt rows) "
    "-> (Tensor, Tensor)"
)


def _or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0, dtype=torch.float32) if tensor is None else tensor


def as_outputs(inputs: Sequence[Any], results: Sequence[Any], with_empties: bool = True) -> tuple[Any, ...]:
    """The fields of Dispatched, from what the native dispatch gives."""
    x, quantizes = inputs[0], inputs[9] != ScaleFormat.GIVEN
    rows, scales, weights, *rest = results
    data = None
    if quantizes:
        rows, data = x.new_empty_strided(rows.shape, (0, 0)), rows
    optional = weights, None, data, scales
    return rows, *([_or_empty(tensor, x) for tensor in optional] if with_empties else optional), *rest


def _dispatch(*inputs: Any) -> tuple[Tensor, ...]:
    return as_outputs(inputs, _native.dispatch(*inputs, False)[:-1])


def _fake_scales(
    x: Tensor, given: Tensor | None, format: int, column_major: bool, shape: list[Any]
) -> Tensor:
    columns, dtype = (x.shape[1] + BLOCK - 1) // BLOCK, torch.float32
    if given is not None:
        columns, dtype = given.shape[1], given.dtype
    elif format == ScaleFormat.UE8M0:
        columns, dtype = (
            ((columns + 3) // 4, torch.int32) if column_major else (columns, torch.float8_e8m0fnu)
        )
    if not column_major:
        return x.new_empty((*shape, columns), dtype=dtype)
    height = (shape[-1] + 3) // 4 * 4
    return x.new_empty_strided(
        (*shape, columns), (columns * height, 1, height)[-len(shape) - 1 :], dtype=dtype
    )


def _fake_dispatch(*inputs: Any) -> tuple[Tensor, ...]:
    x, weights, ids, scales, _, holders, capacity, _, per_expert, format, column_major, *_ = inputs
    experts = Experts(*holders)
    rows: Any
    received: Any
    if capacity is None:
        rows, received = (torch.library.get_ctx().new_dynamic_size() for _ in range(2))
    else:
        rows = capacity * experts.held if per_expert else capacity
        received = 2 * (2 * x.shape[0] + 256) * experts.ranks + 2 * rows + (rows + 3) // 4
    sent = 4 * (4 + experts.ranks + -(-experts.seats // experts.ranks) + ids.numel())
    quantizes = format != ScaleFormat.GIVEN
    if quantizes or scales is not None:
        scales = _fake_scales(
            x, scales, format, column_major, [experts.held, capacity] if per_expert else [rows]
        )
    results = [
        x.new_empty((rows, x.shape[1]), dtype=torch.float8_e4m3fn if quantizes else x.dtype),
        scales,
        None if weights is None else weights.new_empty(rows),
        *(x.new_empty(experts.held, dtype=torch.int32) for _ in range(2)),
        torch.empty(_native.HEADER_WORDS, dtype=torch.int64, device="cpu"),
        *(x.new_empty(words, dtype=torch.int32) for words in (sent, received)),
    ]
    return as_outputs(inputs, results)


def _combine(y: Tensor, weights: Tensor | None, _link: Tensor | None, *rest: Any) -> Tensor:
    *routing, _tokens, needs_grad = rest
    return _native.combine(routing, y, weights, needs_grad, False)[0]


def _fake_combine(y: Tensor, *rest: Any) -> Tensor:
    return y.new_empty((rest[-2], y.shape[1]))


def _dispatch_backward(routing: list[Tensor], rows: Tensor, weights: Tensor | None, *_: int) -> Any:
    tokens, slots, _work = _native.dispatch_backward(routing, rows, weights, False)
    return tokens, _or_empty(slots, rows)


def _fake_dispatch_backward(
    _routing: Any, rows: Tensor, weights: Tensor | None, tokens: int, top_k: int
) -> Any:
    slots = None if weights is None else weights.new_empty((tokens, top_k))
    return rows.new_empty((tokens, rows.shape[1])), _or_empty(slots, rows)


def _combine_backward(routing: list[Tensor], gradient: Tensor, weights: Any, y: Any, _rows: int) -> Any:
    rows, dots, _work = _native.combine_backward(routing, gradient, weights, y, False)
    return rows, _or_empty(dots, rows)


def _fake_combine_backward(_routing: Any, gradient: Tensor, weights: Any, y: Tensor | None, rows: int) -> Any:
    dots = None if y is None else weights.new_empty(rows)
    return gradient.new_empty((rows, gradient.shape[1])), _or_empty(dots, gradient)


def keep_for_dispatch(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    out = Dispatched(*output)
    ctx.needs = inputs[-2:]
    ctx.tokens_and_top_k = inputs[2].shape
    ctx.rows = out.x.shape, out.x.dtype
    ctx.save_for_backward(out.header, out.sent, out.received)
    constants = None if ctx.needs[0] else out.x, None if ctx.needs[1] else out.weights, out.data, out.scales
    ctx.mark_non_differentiable(*[tensor for tensor in constants if tensor is not None])
    # Zeros stand in for an unused output, but only where they must travel.
    ctx.set_materialize_grads(False)


def gradients_of_dispatch(
    ctx: Any, async_op: bool, rows: Tensor | None, weights: Tensor | None, *_: Any
) -> Any:
    """Those of x and the weights, and the Work of a call that has yet to end."""
    routing = list(ctx.saved_tensors)
    shape, dtype = ctx.rows
    if not ctx.needs[0]:
        # Rows of no width carry the weights' gradient.
        rows = routing[1].new_empty((shape[0], 0), dtype=torch.float32)
    elif rows is None:
        rows = routing[1].new_zeros(shape, dtype=dtype)
    if not ctx.needs[1]:
        weights = None
    elif weights is None:
        weights = routing[1].new_zeros(shape[0], dtype=torch.float32)
    if not is_watched(rows, weights):
        *gradients, work = _native.dispatch_backward(routing, rows, weights, async_op)
    else:
        gradients, work = (
            torch.ops.crossdock.dispatch_backward(routing, rows, weights, *ctx.tokens_and_top_k),
            None,
        )
    return [gradient if needed else None for gradient, needed in zip(gradients, ctx.needs, strict=True)], work


def keep_for_combine(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    y, weights, _link, *routing = inputs[:6]
    ctx.rows = y.shape[0]
    ctx.save_for_backward(*routing, weights, y if weights is not None and weights.requires_grad else None)


def gradients_of_combine(ctx: Any, async_op: bool, gradient: Tensor) -> Any:
    """Those of y and the weights, and the Work of a call that has yet to end."""
    *routing, weights, y = ctx.saved_tensors
    if not is_watched(gradient, weights, y):
        rows, dots, work = _native.combine_backward(routing, gradient, weights, y, async_op)
    else:
        (rows, dots), work = (
            torch.ops.crossdock.combine_backward(routing, gradient, weights, y, ctx.rows),
            None,
        )
    return [rows, None if y is None else dots], work


def _register_gradients(name: str, keep: Callable[..., None], gradients_of: Callable[..., Any]) -> None:
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        first_two = gradients_of(ctx, False, *gradients)[0]
        return *first_two, *[None] * (len(ctx.needs_input_grad) - 2)

    torch.library.register_autograd(f"crossdock::{name}", backward, setup_context=keep, lib=_library)


_KERNELS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "dispatch": (_dispatch, _fake_dispatch),
    "combine": (_combine, _fake_combine),
    "dispatch_backward": (_dispatch_backward, _fake_dispatch_backward),
    "combine_backward": (_combine_backward, _fake_combine_backward),
}
for _name, (_real, _fake) in _KERNELS.items():
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"crossdock::{_name}", _fake, lib=_library)
_register_gradients("dispatch", keep_for_dispatch, gradients_of_dispatch)
_register_gradients("combine", keep_for_combine, gradients_of_combine)


def is_watched(*tensors: Tensor | None) -> bool:
    """Whether a compiler, a dispatch mode or a subclass must see the call. Others skip the dispatcher."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or not _PLAIN.issuperset(map(type, tensors))
    )
