"""What dispatch returns."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from crossdock._capture import Vintage
from crossdock._operators import BLOCK, Dispatched


def _exponents(scales: Tensor) -> Tensor:
    """As int32. Inductor cannot view column-major words as bytes."""
    if scales.dtype != torch.int32:
        return scales.view(torch.uint8).int()
    shifts = torch.arange(0, 32, 8, dtype=torch.int32, device=scales.device)
    return ((scales[..., None] >> shifts) & 255).flatten(-2)


class _Dequantize(torch.autograd.Function):
    """The gradient goes to the stand-in as it is, so it keeps its precision."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, data: Tensor, scales: Tensor) -> Tensor:
        whole_blocks, rest = divmod(data.shape[-1], BLOCK)
        if scales.dtype != torch.float32:
            scales = (_exponents(scales) << 23).view(torch.float32)
        rows = data.to(stand_in.dtype)
        blocks = rows[..., : whole_blocks * BLOCK].unflatten(-1, (whole_blocks, BLOCK))
        blocks.mul_(scales[..., :whole_blocks, None])
        if rest:
            rows[..., -rest:].mul_(scales[..., whole_blocks, None])
        return rows

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, None


class Form(NamedTuple):
    """What a dispatch was asked for."""

    tokens: int
    origin: tuple[int, int]  # the group and its number of experts
    experts_and_rows: tuple[int, int] | None
    weights_dtype: torch.dtype | None
    quantized: bool
    has_scales: bool


class Routed:
    """The rows that this rank's experts must process, ordered by expert, source rank, token and slot."""

    def __init__(self, out: Dispatched, form: Form) -> None:
        def shaped(rows: Tensor) -> Tensor:
            return rows if form.experts_and_rows is None else rows.unflatten(0, form.experts_and_rows)

        self.offsets, self.counts = out.offsets, out.counts
        self.weights = None if form.weights_dtype is None else shaped(out.weights).to(form.weights_dtype)
        self.data = shaped(out.data if form.quantized else out.x) if form.has_scales else None
        self.scales = out.scales if form.has_scales else None
        self.stand_in = shaped(out.x) if form.quantized else None
        self._x = None if form.quantized else shaped(out.x)
        if form.quantized:
            self._vintage = Vintage(out.data)
        self._routing, self._link, self._form = [out.header, out.sent, out.received], out.link, form

    @property
    def x(self) -> Tensor:
        """After quantize=, the rows are made from `data` and `scales` when they are first asked for."""
        if self._x is not None:
            return self._x
        with torch.enable_grad():
            rows: Tensor = _Dequantize.apply(self.stand_in, self.data, self.scales)
        if not self._vintage.is_replayed():
            self._x = rows
        return rows

    @x.setter
    def x(self, rows: Tensor) -> None:
        self._x = rows
