from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

MAX_EXPERTS: int
JOURNAL_LENGTH: int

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
    def status(self, recent: int) -> str: ...
    def check(self) -> None: ...
    def stats(self) -> tuple[int, int, int, str | None]: ...

class Routing:
    def belongs_to(self, backend: Backend, experts: int) -> bool: ...
    def combine(self, y: Tensor, weights: Tensor | None, needs_grad: bool) -> Tensor: ...
    def dispatch_backward(
        self, rows: Tensor | None, weights: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]: ...
    def combine_backward(
        self, gradient: Tensor, weights: Tensor | None, y: Tensor | None
    ) -> tuple[Tensor, Tensor | None]: ...

def make_process_group(store: dist.Store, backend: Backend) -> dist.ProcessGroup: ...
def watch_for_interrupts() -> None: ...
def view_jobs_here(recent: int) -> list[str]: ...
def shut_down_all(abort: bool) -> None: ...
def commands_per_second() -> float: ...
def first_expert(experts: int, ranks: int, rank: int) -> int: ...
def dispatch(
    backend: Backend,
    experts: int,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor | None,
    rows_need_grad: bool,
    weights_need_grad: bool,
) -> tuple[Routing, Tensor, Tensor | None, Tensor, Tensor]: ...
