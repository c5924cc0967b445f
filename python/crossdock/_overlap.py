"""Calls that run beside the caller's work, in the backward pass too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

Result = TypeVar("Result")


class Pending(Generic[Result]):
    """What a call with async_op=True returns."""

    def __init__(self, finish: Callable[[], Result], work: Any) -> None:
        self._finish: Callable[[], Result] | None = finish
        self._work, self._grad_mode = work, torch.is_grad_enabled()

    def wait(self) -> Result:
        """Gives the result. On CUDA it is the current stream that waits, and not the host."""
        if self._finish is not None:
            if self._work is not None:
                self._work.wait()
            with torch.set_grad_enabled(self._grad_mode):
                self._result = self._finish()
            self._finish = self._work = None
        return self._result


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
    inputs: Sequence[Any],
    link: Tensor | None,
    output: Any,
    keep: Callable[..., None],
    gradients_of: Callable[..., Any],
) -> Callable[[], Any]:
    """Ties the output of a call that has started to its first two inputs, once the result is called."""
    way_back = _WayBack(gradients_of)
    token = _Call.apply(way_back, *inputs[:2], link)

    def keep_output(ctx: Any) -> Any:
        keep(ctx, inputs, output)
        return output

    return lambda: _Wait.apply(token, way_back, keep_output)
