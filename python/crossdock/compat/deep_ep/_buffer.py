"""DeepEP V1, in its normal and low-latency modes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from crossdock import _native
from crossdock._operators import ScaleFormat
from crossdock.compat.deep_ep._base import WINDOW_BYTES, BufferBase, refuse
from crossdock.compat.deep_ep._routes import Blocks, Derived, RowPerExpert, RowPerRank, Tokens
from crossdock.compat.deep_ep.utils import EventHandle, EventOverlap


@dataclass
class Config:
    """Accepted, and not used."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return WINDOW_BYTES

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return WINDOW_BYTES


@dataclass
class NormalHandle:
    route: RowPerRank

    def __getitem__(self, index: int) -> Tensor:
        """As in DeepEP, only this rank's column is filled in."""
        if index != 0:
            raise IndexError("Crossdock's handle has only the rank prefix matrix")
        blocks, arrivals = self.route.blocks, self.route.origins().arrivals_by_rank
        matrix = arrivals.new_zeros(blocks.ranks, blocks.ranks)
        matrix[:, blocks.backend.rank()] = arrivals
        return matrix


@dataclass
class LowLatencyHandle:
    """Its tensors are made when they are asked for, which frameworks do not."""

    route: RowPerExpert
    max_tokens: int
    hidden: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.route.blocks.held, self.route.blocks.ranks * self.max_tokens

    @functools.cached_property
    def combine_buffer(self) -> Tensor:
        return self.route.counts.new_empty((*self.shape, self.hidden), dtype=torch.bfloat16)

    @Derived
    def _sources(self) -> tuple[Tensor, Tensor]:
        (experts, each), ranks, origins = self.shape, self.route.blocks.ranks, self.route.origins()
        tokens = origins.token.new_zeros(experts * each + 1)
        tokens[origins.row.where(origins.is_used, -1)] = origins.token
        pairs = (origins.row // each * ranks + origins.rank).where(origins.is_used, 0)
        counts = (
            pairs.new_zeros(experts * ranks).index_add_(0, pairs, origins.is_used.long()).view(experts, ranks)
        )
        return tokens[:-1].view(experts, each), (counts.cumsum(1) - counts) << 32 | counts

    def __len__(self) -> int:
        return 5

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        return (
            self._sources[index]
            if index < 2
            else (self.max_tokens, self.hidden, self.route.blocks.experts)[index - 2]
        )


def _ranks_of_tokens(is_token_in_rank: Tensor) -> Tensor:
    """As ids, where each rank is one expert."""
    ranks = torch.arange(is_token_in_rank.shape[1], device=is_token_in_rank.device).where(
        is_token_in_rank, -1
    )
    if ranks.shape[1] <= _native.MAX_TOP_K:
        return ranks
    if len(ranks) and is_token_in_rank.sum(1).max() > _native.MAX_TOP_K:
        raise ValueError(f"a token may go to at most {_native.MAX_TOP_K} ranks")
    return ranks.topk(_native.MAX_TOP_K).values


class Buffer(BufferBase):
    num_sms = 20

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: object = None,
        *,
        use_fabric: bool = False,
        **others: object,
    ) -> None:
        refuse(enable_shrink=enable_shrink, comm=comm, **others)
        super().__init__(group, explicitly_destroy)
        self.rank, self.group_size = self._backend.rank(), self._backend.size()
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.enable_shrink = low_latency_mode, False

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Frameworks ask this to learn whether FP8 works."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return WINDOW_BYTES

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        count = functools.partial(self._blocks(num_experts).count, topk_idx)
        (per_rank, per_expert, in_rank), event = self._launch(count, topk_idx, previous_event, async_finish)
        return per_rank, None, per_expert, in_rank, event

    def dispatch(
        self,
        x: Tokens,
        handle: NormalHandle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        **others: object,
    ) -> tuple[Any, ...]:
        refuse(**others)
        if handle is not None:
            if topk_idx is not None or topk_weights is not None:
                raise ValueError("a dispatch with a handle takes no topk_idx or topk_weights")
            rows, event = self._launch(lambda: handle.route.again(x), x, previous_event, async_finish)
            return rows, None, None, None, None, event
        if num_tokens_per_rank is None or num_tokens_per_expert is None or is_token_in_rank is None:
            raise ValueError("a dispatch needs a handle, or the three tensors of get_dispatch_layout")
        blocks = self._blocks(len(num_tokens_per_expert))

        capacity = num_worst_tokens or None

        def work() -> tuple[Any, ...]:
            if topk_idx is None:
                return self._dispatch_without_ids(
                    blocks, x, is_token_in_rank, num_tokens_per_expert, capacity
                )
            *received, route = RowPerRank.dispatch(blocks, x, topk_idx, topk_weights, capacity)
            return *received, route.counts_on_host, route

        inputs = x, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights
        (*received, counts, route), event = self._launch(work, inputs, previous_event, async_finish)
        counts = [count + -count % expert_alignment for count in counts]
        return *received, counts, NormalHandle(route), event

    def _dispatch_without_ids(
        self, blocks: Blocks, x: Tokens, in_rank: Tensor, per_expert: Tensor, capacity: int | None
    ) -> tuple[Any, ...]:
        totals = per_expert[:0]
        if capacity is None:
            totals = per_expert.clone()
            self._backend.allreduce([totals], dist.AllreduceOptions()).wait()
        ranks = self._blocks(self.group_size)
        rows, _, _, route = RowPerRank.dispatch(ranks, x, _ranks_of_tokens(in_rank), None, capacity)
        return rows, None, None, totals[blocks.first : blocks.first + blocks.held].tolist(), route

    def combine(
        self,
        x: Tensor,
        handle: NormalHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        **others: object,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        refuse(**others)
        inputs = x, topk_weights, bias
        results, event = self._launch(
            lambda: handle.route.combine(*inputs), inputs, previous_event, async_finish
        )
        return *results, event

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """The modes share a window that needs no cleaning."""

    def _launch_with_hook(
        self, work: Callable[[], Any], inputs: object, async_finish: bool, return_recv_hook: bool
    ) -> tuple[Any, EventOverlap, Callable[[], None] | None]:
        result, event = self._launch(work, inputs, None, async_finish or return_recv_hook)
        return result, event, event.current_stream_wait if return_recv_hook else None

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        **others: object,
    ) -> tuple[Any, ...]:
        refuse(dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats, **others)
        if len(x) > num_max_dispatch_tokens_per_rank:
            raise ValueError(
                f"x has {len(x)} tokens, "
                f"but num_max_dispatch_tokens_per_rank is {num_max_dispatch_tokens_per_rank}"
            )
        format = (
            ScaleFormat.UE8M0
            if use_ue8m0
            else ScaleFormat.POWER_OF_TWO
            if round_scale
            else ScaleFormat.FLOAT32
        )

        def work() -> tuple[Tokens, RowPerExpert]:
            rows, _, _, route = RowPerExpert.dispatch(
                self._blocks(num_experts),
                x,
                topk_idx,
                None,
                capacity=self.group_size * num_max_dispatch_tokens_per_rank,
                per_expert=True,
                format=format if use_fp8 else ScaleFormat.GIVEN,
                column_major=True,
            )
            if cumulative_local_expert_recv_stats is not None:
                cumulative_local_expert_recv_stats.add_(route.counts)
            return rows, route

        inputs = x, topk_idx, cumulative_local_expert_recv_stats
        (rows, route), event, hook = self._launch_with_hook(work, inputs, async_finish, return_recv_hook)
        handle = LowLatencyHandle(route, num_max_dispatch_tokens_per_rank, x.shape[1])
        rows = (rows[0].unflatten(0, handle.shape), rows[1]) if use_fp8 else rows.unflatten(0, handle.shape)
        return rows, route.counts, handle, event, hook

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        return handle.combine_buffer

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        **others: object,
    ) -> tuple[Tensor, EventOverlap, Callable[[], None] | None]:
        refuse(use_logfmt=use_logfmt, combine_wait_recv_cost_stats=combine_wait_recv_cost_stats, **others)
        y = handle.combine_buffer if zero_copy else x

        def work() -> Tensor:
            return handle.route.combine_weighted(y, topk_weights.masked_fill(topk_idx < 0, 0), out)

        return self._launch_with_hook(work, (y, topk_idx, topk_weights, out), async_finish, return_recv_hook)
