"""Making groups, and managing their windows."""

import atexit
import os
import signal
import sys
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any, TypedDict

import torch
import torch.distributed as dist

from crossdock import _attempt, _companion, _native, _shrink


@dataclass(kw_only=True)
class Options:
    """A group's `pg_options`. A field left at None takes its CROSSDOCK_ variable, or the default."""

    window_size: int | str | None = None
    num_sms: int | None = None
    peer_access: bool | str | None = None
    on_error: str | None = None
    collectives: str | None = None
    network: str | None = None
    host_id: str | None = None
    ifname: str | None = None
    nic: str | None = None
    traffic_class: int | None = None
    service_level: int | None = None
    pkey_index: int | None = None

    def _settings(self) -> _native.Settings:
        given = {field.name: getattr(self, field.name) for field in fields(Options)}
        return _native.Settings({name: str(value) for name, value in given.items() if value is not None})


class Stats(TypedDict):
    window_bytes: int
    peer_bytes_sent: int
    network_bytes_sent: int
    network: str | None


def _make_backend(
    store: dist.Store,
    name: str,
    rank: int,
    size: int,
    members: list[int],
    timeout: timedelta,
    options: Options,
) -> _native.Backend:
    """`members` is empty for the default group."""
    # A handler of the program's own may mean to let the step finish.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _native.watch_for_interrupts()
    settings = options._settings()
    world = _find_backend(dist.group.WORLD) if members and dist.group.WORLD else None
    origin = world or _attempt.agree(store, name, rank, members or list(range(size)), timeout)
    return _native.Backend.create(store, name, rank, size, members, timeout, settings, origin)


def create(arguments: Any, options: Any, backend_string: str, device: torch.device | None) -> Any:
    """What PyTorch calls for a new group."""
    # They may be meant for another backend of the group, or for the one that the script was written for.
    if options is None or isinstance(options, torch._C._distributed_c10d.Backend.Options):
        options = Options()
    if not isinstance(options, Options):
        raise TypeError(f"pg_options must be crossdock.Options, not {type(options).__qualname__}")
    backend = _make_backend(
        arguments.store,
        arguments.group_id,
        arguments.group_rank,
        arguments.group_size,
        arguments.global_ranks_in_group,
        arguments.timeout,
        options,
    )
    # A ProcessGroup would replace PyTorch's own, and drop the gloo in "cpu:gloo,cuda:crossdock".
    if ":" in backend_string:
        return backend
    group = _native.make_process_group(arguments.store, backend)
    group.bound_device_id = device
    return group


def _supports_coalescing(_backend: _native.Backend) -> bool:
    """batch_isend_irecv asks this of one backend for both devices. Scripts expect a Work for each of a
    batch's operations on the CPU, as from Gloo, and one for all on CUDA."""
    return sys._getframe(1).f_locals.get("device") != torch.device("cpu")


_native.Backend.supports_coalescing = property(_supports_coalescing)
_native.Backend.supports_shrinking = property(_shrink.supports_shrinking)


@atexit.register
def _shut_down() -> None:
    """Peers may still need queued work. After an uncaught exception they must not wait for it."""
    _native.shut_down_all(hasattr(sys, "last_value"))


def _find_backend(group: dist.ProcessGroup) -> _native.Backend | None:
    backends = (group._get_backend(device) for device in group._device_types)
    return next((backend for backend in backends if isinstance(backend, _native.Backend)), None)


def _checked(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if group is None:
        if not dist.is_initialized():
            raise ValueError("there is no default group yet: call crossdock.init() first")
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"group must be a process group that this rank belongs to, not {group!r}")
    return group


def backend_of(group: dist.ProcessGroup | None) -> _native.Backend:
    group = _checked(group)
    if backend := _find_backend(group) or _companion.of(group):
        return backend
    raise ValueError(f"group must use the crossdock backend, not {dist.get_backend(group)}")


def backend_beside(group: dist.ProcessGroup | None) -> _native.Backend:
    """The group's own, or one of the same ranks and timeout if it has another backend."""
    group = _checked(group)
    if not _find_backend(group) and not _companion.of(group):
        options = getattr(group._get_backend(group._device_types[0]), "options", None)
        backend = _make_backend(
            dist.PrefixStore("companion", group.get_group_store()),
            group.group_name,
            group.rank(),
            group.size(),
            dist.get_process_group_ranks(group),
            getattr(options, "_timeout", dist.default_pg_timeout),
            Options(),
        )
        _companion.attach(group, backend)
    return backend_of(group)


def _pick_device(wanted: torch.device | str | None) -> torch.device:
    device = torch.device(wanted or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise ValueError(f"device is '{device}', but PyTorch sees no GPU")
    if device.index is None:
        local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("RANK") or 0)
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def init(
    device: torch.device | str | None = None,
    *,
    timeout: timedelta | None = None,
    options: Options | None = None,
) -> torch.device:
    """Starts the default group from torchrun's variables, and returns this rank's device.

    Without those variables the group is this process alone. `device` defaults to a GPU chosen by
    LOCAL_RANK, shared if there are too few, or to the CPU where there is none.
    """
    picked = _pick_device(device)
    alone: dict[str, Any] = {}
    if "RANK" not in os.environ and "WORLD_SIZE" not in os.environ:
        alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("crossdock", timeout=timeout, pg_options=options, **alone)
    return picked


def reserve(group: dist.ProcessGroup | None = None, device: torch.device | str | None = None) -> None:
    """Makes the group's window now instead of at its first operation. All its ranks must call this.

    `device` defaults to the current GPU, or to the CPU where there is none.
    """
    backend_of(group).reserve(torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")))


def release(group: dist.ProcessGroup | None = None) -> None:
    """Waits for the group's work and frees its windows. All its ranks must call this."""
    backend_of(group).release()


def check(group: dist.ProcessGroup | None = None) -> None:
    """Waits for the group's queued work, and raises `Error` if any of it failed."""
    backend_of(group).check()


def status(group: dist.ProcessGroup | None = None, *, recent: int = 0) -> str:
    """Where each rank of the group is, with its `recent` last operations. No other rank needs to call."""
    return backend_of(group).status(checked_recent(recent))


def checked_recent(count: int) -> int:
    if not 0 <= count <= _native.JOURNAL_LENGTH:
        raise ValueError(f"recent must be from 0 to {_native.JOURNAL_LENGTH}, not {count}")
    return count


def stats(group: dist.ProcessGroup | None = None) -> Stats:
    """This rank's largest window and its traffic so far. Waits for the group's queued work."""
    window, peers, network, wire = backend_of(group).stats()
    return Stats(window_bytes=window, peer_bytes_sent=peers, network_bytes_sent=network, network=wire)
