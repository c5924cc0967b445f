"""What results that are made at their first use need to know of CUDA graphs."""

import torch
from torch import Tensor


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on this tensor is going into a graph. A compiler's graphs see to themselves."""
    return tensor.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()


class Vintage:
    """When a tensor was made. A graph's replays rewrite it, but not what was derived outside the graph."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._captured = tensor, is_capturing(tensor)

    def is_replayed(self) -> bool:
        return self._captured and not is_capturing(self._tensor)
