from collections.abc import Iterable

import torch.distributed as dist


class Error(dist.DistBackendError):
    """A failure that involves other ranks. `ranks` holds the global ranks at fault."""

    __module__ = "crossdock"

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)
