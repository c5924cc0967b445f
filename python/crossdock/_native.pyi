from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

MAX_EXPERTS: int
JOURNAL_LENGTH: int
MAX_TOP_K: int
HEADER_WORDS: int

_Pass = tuple[Tensor, Tensor | None, dist.Work | None]

class Settings:
    window_bytes: int
    num_sms: int
    peer_access: bool
    host_id: str
    ifname: str
    bulk_copies: bool
    loses_peer_writes: bool
    first_sequence: int
    max_depth: int
    def __init__(self, options: dict[str, str]) -> None: ...

class Backend:
    id: int
    supports_coalescing: property
    supports_shrinking: property
    options: torch._C._distributed_c10d.Backend.Options
    @staticmethod
    def create(
        store: dist.Store,
        group: str,
        rank: int,
        size: int,
        global_ranks: list[int],
        timeout: timedelta,
        settings: Settings,
        attempt_or_world: str | Backend,
    ) -> Backend: ...
    def rank(self) -> int: ...
    def size(self) -> int: ...
    def reserve(self, device: torch.device) -> None: ...
    def release(self) -> None: ...
    def abort(self) -> None: ...
    def shutdown(self) -> None: ...
    def allreduce(self, tensors: list[Tensor], options: dist.AllreduceOptions) -> dist.Work: ...
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor]) -> dist.Work: ...
    def status(self, recent: int) -> str: ...
    def check(self) -> None: ...
    def stats(self) -> tuple[int, int, int, str | None]: ...

def make_process_group(store: dist.Store, backend: Backend) -> dist.ProcessGroup: ...
def watch_for_interrupts() -> None: ...
def view_jobs_here(recent: int) -> list[str]: ...
def shut_down_all(abort: bool) -> None: ...
def commands_per_second() -> float: ...
def first_expert(experts: int, ranks: int, rank: int) -> int: ...

# A routing is its three tensors. The last result is the Work of an async call.
def dispatch(*arguments: Any) -> tuple[Any, ...]: ...
def combine(
    routing: list[Tensor], y: Tensor, weights: Tensor | None, needs_grad: bool, async_op: bool, /
) -> _Pass: ...
def dispatch_backward(
    routing: list[Tensor], rows: Tensor, weights: Tensor | None, async_op: bool, /
) -> _Pass: ...
def combine_backward(
    routing: list[Tensor], gradient: Tensor, weights: Tensor | None, y: Tensor | None, async_op: bool, /
) -> _Pass: ...
def sum(
    routing: list[Tensor],
    y: Tensor,
    weights: Tensor | None,
    values: Tensor | None,
    biases: list[Tensor],
    out: Tensor | None,
    /,
) -> _Pass: ...
def origins(routing: list[Tensor]) -> list[Tensor]: ...
def dispatch_again(
    routing: list[Tensor],
    x: Tensor,
    scales: Tensor | None,
    format: int,
    column_major: bool,
    async_op: bool,
    /,
) -> _Pass: ...
