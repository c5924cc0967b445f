from collections.abc import Callable

import torch


class EventHandle:
    """The work that is on the current stream now. Calls on CPU tensors leave none."""

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event() if torch.cuda.is_initialized() else None

    def current_stream_wait(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


class EventOverlap:
    """An event that may be missing. As a context, it is waited for on the way out."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: object = None) -> None:
        self.event, self.extra_tensors = event, extra_tensors
        self._hooks: list[Callable[[], object]] = []
        self._releases = False

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        self._hooks.append(hook_after_wait)

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event is not None:
            self.event.current_stream_wait()
        while self._hooks:
            self._hooks.pop(0)()
        if release_handle:
            self.event = None

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        self._releases = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *_: object) -> None:
        self.current_stream_wait(self._releases)
        self._releases = False
