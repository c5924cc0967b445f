"""What both generations of buffer have: a group, a stream, and refusals."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from crossdock._group import backend_beside
from crossdock.compat.deep_ep._routes import Blocks, Route
from crossdock.compat.deep_ep.utils import EventHandle, EventOverlap

# Every size hint, since the window serves any batch. So no trainer ever rebuilds its buffer.
WINDOW_BYTES = 64 << 20

Result = TypeVar("Result")


def refuse(**arguments: object) -> None:
    """For those that would change results. None and False ask for nothing."""
    if asked := [name for name, value in arguments.items() if value is not None and value is not False]:
        raise NotImplementedError(f"Crossdock's deep_ep does not support {' or '.join(asked)}")


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, tuple | list):
        for each in value:
            yield from _leaves(each)
    else:
        yield value
        if isinstance(value, Route):
            yield from value.tensors


def _tensors_in(values: object) -> list[Tensor]:
    return [leaf for leaf in _leaves(values) if isinstance(leaf, Tensor) and leaf.is_cuda]


class BufferBase:
    def __init__(self, group: dist.ProcessGroup, explicitly_destroy: bool) -> None:
        self.group, self.explicitly_destroy = group, explicitly_destroy
        self._backend = backend_beside(group)
        self._blocks = functools.cache(functools.partial(Blocks, self._backend))
        # A call may be several operations, which another thread's must not come between.
        self._lock = threading.Lock()

    def destroy(self) -> None:
        """The window is the group's, and goes with that."""

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(priority=-1)

    def get_comm_stream(self) -> torch.cuda.Stream:
        return self._stream

    def _launch(
        self,
        work: Callable[[], Result],
        inputs: object,
        after: EventHandle | EventOverlap | None,
        detached: bool,
    ) -> tuple[Result, EventOverlap]:
        """If `detached`, on the buffer's own stream, which waits for `after` or else for the current one."""
        with self._lock:
            on_gpu = _tensors_in(inputs) if detached else []
            after = after.event if isinstance(after, EventOverlap) else after
            if not on_gpu:
                if after is not None:
                    after.current_stream_wait()
                return work(), EventOverlap(EventHandle() if detached else None)
            current, after = torch.cuda.current_stream(), after or EventHandle()
            with torch.cuda.stream(self._stream):
                after.current_stream_wait()
                result, ended = work(), EventHandle()
            for route in _leaves(result):
                if isinstance(route, Route):
                    route.made = ended
            for tensors, stream in [(on_gpu, self._stream), (_tensors_in(result), current)]:
                for tensor in tensors:
                    tensor.record_stream(stream)
            return result, EventOverlap(ended)
