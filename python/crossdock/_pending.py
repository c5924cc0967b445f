from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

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
