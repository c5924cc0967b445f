"""Autograd for calls that skip PyTorch's dispatcher, which would cost several times what they do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class _Whole(torch.autograd.Function):
    """A call that has ended."""

    @staticmethod
    def forward(ctx: Any, gradients_of: Callable[..., Any], keep: Callable[[Any], Any], *inputs: Any) -> Any:
        ctx.gradients_of = gradients_of
        return keep(ctx)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients_of(ctx, False, *gradients)[0], None


@dataclass
class _WayBack:
    """The backward call, between its start and its end."""

    gradients_of: Callable[..., Any]
    under_way: Any = None


# Autograd runs its nodes in the reverse of the order in which they were made. So the node of wait() starts
# the backward call, and whatever ran between the call and its wait() runs before the call's node waits.
class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, way_back: _WayBack, *inputs: Any) -> Tensor:
        ctx.way_back = way_back
        token: Tensor = inputs[0].new_empty(0)
        return token

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _token: Tensor) -> tuple[Tensor | None, ...]:
        (gradients, work), ctx.way_back.under_way = ctx.way_back.under_way, None
        if work is not None:
            work.wait()
        return None, *gradients, None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, way_back: _WayBack, keep: Callable[[Any], Any]) -> Any:
        ctx.way_back, ctx.token = way_back, token.detach()
        return keep(ctx)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.way_back.under_way = ctx.way_back.gradients_of(ctx, True, *gradients)
        return ctx.token, None, None


def tie(
    inputs: tuple[Tensor, Tensor | None, Tensor | None],
    keep: Callable[[Any], Any],
    gradients_of: Callable[..., Any],
    async_op: bool,
) -> Callable[[], Any]:
    """Ties what `keep` returns to the rows, weights and link of a call, once the result is called."""
    if not async_op:
        return lambda: _Whole.apply(gradients_of, keep, *inputs)
    way_back = _WayBack(gradients_of)
    token = _Call.apply(way_back, *inputs)
    return lambda: _Wait.apply(token, way_back, keep)
