"""DeepEP V2."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from crossdock._operators import worst_case
from crossdock.compat.deep_ep._base import WINDOW_BYTES, BufferBase, refuse
from crossdock.compat.deep_ep._routes import Blocks, Derived, Origins, RowPerExpert, RowPerRank, Tokens
from crossdock.compat.deep_ep.utils import EventHandle, EventOverlap

# Callers pass these back as tuning arguments, which are not used.
NOMINAL_SMS, NOMINAL_QPS = 16, 1


@dataclass(eq=False)
class EPHandle:
    """Its tensors are made when they are first asked for."""

    route: RowPerExpert | RowPerRank
    topk_idx: Tensor
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    is_exact: bool

    @property
    def do_expand(self) -> bool:
        return isinstance(self.route, RowPerExpert)

    @property
    def num_experts(self) -> int:
        return self.route.blocks.experts

    @property
    def dst_buffer_slot_idx(self) -> Tensor:
        """Tokens have no slots in a buffer here."""
        return self.topk_idx.new_empty(0, dtype=torch.int32)

    @Derived
    def num_unaligned_recv_tokens_per_expert(self) -> Tensor:
        self.route.await_plan()
        return self.route.counts

    @functools.cached_property
    def num_recv_tokens_per_expert_list(self) -> list[int]:
        return [count + -count % self.expert_alignment for count in self.route.counts_on_host]

    @Derived
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        counts, align = self.num_unaligned_recv_tokens_per_expert, self.expert_alignment
        if self.do_expand:
            return self.route.offsets if align == 1 else self.route.offsets - -counts % align
        return (counts + -counts % align).cumsum(0, dtype=torch.int32)

    @Derived
    def _origins(self) -> Origins:
        return self.route.origins()

    @property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        return self._origins.arrivals_by_rank

    @Derived
    def num_recv_tokens(self) -> int:
        if self.is_exact:
            return int(self._origins.arrivals_by_rank[-1])
        return self.route.blocks.ranks * self.num_max_tokens_per_rank

    @Derived
    def recv_src_metadata(self) -> Tensor:
        """Per token received: its number among all ranks', its rank, and each slot's expanded row."""
        origins = self._origins
        table = origins.token.new_full((self.num_recv_tokens + 1, 2 + self.route.top_k), -1)
        lines = (origins.arrivals - 1).where(origins.is_used, -1).long()
        table[lines, 0] = (origins.rank * self.num_max_tokens_per_rank + origins.token).int()
        table[lines, 1] = origins.rank.int()
        if self.do_expand:
            table[lines, 2 + origins.slot] = origins.row.int()
        return table[:-1]


class ElasticBuffer(BufferBase):
    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
        **others: object,
    ) -> None:
        refuse(**{"allow_multiple_reduction=False": not allow_multiple_reduction}, **others)
        super().__init__(group, explicitly_destroy)
        self._device = torch.device("cpu")  # of the last dispatch, so that ranks agree where a barrier meets
        self.num_bytes, self.num_max_tokens_per_rank = num_bytes or WINDOW_BYTES, num_max_tokens_per_rank
        self.deterministic, self.allow_hybrid_mode = deterministic, allow_hybrid_mode
        self.allow_multiple_reduction, self.prefer_overlap_with_compute = True, prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps or NOMINAL_QPS
        # To callers the group is one domain, whatever hosts it spans.
        self.rank_idx = self.scaleup_rank_idx = self._backend.rank()
        self.num_ranks = self.num_scaleup_ranks = self.num_nvlink_ranks = self._backend.size()
        self.scaleout_rank_idx, self.num_scaleout_ranks, self.num_rdma_ranks = 0, 1, 1

    @staticmethod
    def get_buffer_size_hint(*_arguments: object, **_keywords: object) -> int:
        return WINDOW_BYTES

    def get_theoretical_num_sms(self, *_arguments: object, **_keywords: object) -> int:
        return NOMINAL_SMS

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return NOMINAL_QPS

    def get_logical_domain_size(self) -> tuple[int, int]:
        return 1, self.num_ranks

    get_physical_domain_size = get_logical_domain_size

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        if self._device.type == "cpu" and torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        with self._lock:
            self._backend.allreduce([torch.empty(0, device=self._device)], dist.AllreduceOptions()).wait()
        if with_cpu_sync:
            self._backend.check()

    def dispatch(
        self,
        x: Tokens,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        **others: object,
    ) -> tuple[Tokens, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        refuse(**others)
        if (handle is None) == (topk_idx is None) or (handle is None and num_experts is None):
            raise ValueError("a dispatch needs either a handle, or topk_idx and num_experts")
        ids: Any = topk_idx if handle is None else handle.topk_idx
        limit = num_max_tokens_per_rank or self.num_max_tokens_per_rank
        align, is_exact = expert_alignment or 1, do_cpu_sync is None or bool(do_cpu_sync)
        if handle is None and not is_exact and len(ids) > limit:
            raise ValueError(f"x has {len(ids)} tokens, but num_max_tokens_per_rank is {limit}")

        column_major = use_tma_aligned_col_major_sf

        def fresh(blocks: Blocks) -> tuple[Any, ...]:
            tokens = self.num_ranks * limit
            if not do_expand:
                return by_rank(blocks, None if is_exact else tokens)
            capacity = None if is_exact else worst_case(tokens, ids.shape[1], blocks.held, align)
            return RowPerExpert.dispatch(
                blocks, x, ids, topk_weights, capacity, align=align, column_major=column_major
            )

        def by_rank(blocks: Blocks, capacity: int | None) -> tuple[Any, ...]:
            return RowPerRank.dispatch(blocks, x, ids, topk_weights, capacity, column_major=column_major)

        def again(route: RowPerExpert | RowPerRank) -> tuple[Any, ...]:
            if isinstance(route, RowPerRank):
                # The same ids give the same rows, and those get their ids and weights in the one launch.
                return *by_rank(route.blocks, route.rows)[:-1], route
            rows = route.again(x, column_major)
            return rows, None, None if topk_weights is None else route.weights_of_rows(topk_weights), route

        def work() -> tuple[Any, ...]:
            # There is no epilogue, so all of it waits.
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            results = fresh(self._blocks(num_experts or 0)) if handle is None else again(handle.route)
            if cumulative_local_expert_recv_stats is not None:
                cumulative_local_expert_recv_stats.add_(results[-1].counts)
            return *results, ids.clone() if handle is None and do_handle_copy else ids

        inputs = x, ids, topk_weights, cumulative_local_expert_recv_stats, handle and handle.route
        results, event = self._launch(work, inputs, previous_event, async_with_compute_stream)
        rows, row_ids, weights, route, kept_ids = results
        self._device = ids.device
        handle = handle or EPHandle(route, kept_ids, align, limit, num_sms or NOMINAL_SMS, is_exact)
        return rows, row_ids, weights, handle, event

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        **others: object,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        refuse(**others)
        inputs = x, topk_weights, bias

        def work() -> tuple[Tensor, Tensor | None]:
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            return handle.route.combine(*inputs)

        results, event = self._launch(work, inputs, previous_event, async_with_compute_stream)
        return *results, event
