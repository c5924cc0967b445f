"""Each torch.distributed operation as a call to time, with the result that it must give."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass
class Call:
    run: Callable[..., object]  # takes `group`
    is_right: Callable[[], bool]  # after one run


class Tensors:
    """Operations on a buffer of `elements` for each rank."""

    def __init__(self, elements: int, device: torch.device, dtype: torch.dtype, offset: int = 0) -> None:
        """The buffers start `offset` elements into their memory."""
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._elements, self._device, self._dtype = elements, device, dtype
        self.mine, self.out = (
            torch.empty(offset + self._ranks * elements, device=device, dtype=dtype)[offset:].view(
                self._ranks, -1
            )
            for _ in range(2)
        )
        self.mine.copy_(self._input_of(self._rank))

    def _input_of(self, rank: int) -> Tensor:
        """Whole numbers, so that every backend must give the same sums."""
        generator = torch.Generator(self._device).manual_seed(rank)
        bound = max(1, 127 // self._ranks)
        shape = self._ranks, self._elements
        return torch.randint(
            -bound, bound + 1, shape, generator=generator, device=self._device, dtype=self._dtype
        )

    def _inputs(self) -> Iterator[Tensor]:
        return map(self._input_of, range(self._ranks))

    def _holds_sum(self) -> bool:
        return torch.equal(self.mine, sum(self._inputs(), torch.zeros_like(self.mine)))

    def _holds_my_sum(self) -> bool:
        rows = (tensor[self._rank] for tensor in self._inputs())
        return torch.equal(self.out[0], sum(rows, torch.zeros_like(self.out[0])))

    def _holds_rows(self, row: int) -> bool:
        return all(map(torch.equal, self.out, (tensor[row] for tensor in self._inputs())))

    def all_reduce(self) -> Call:
        return Call(partial(dist.all_reduce, self.mine), self._holds_sum)

    def _coalesced(self, call: Callable[..., object], *sides: Tensor) -> Callable[..., None]:
        """One call for each row of the sides."""
        rows = list(zip(*sides, strict=True))

        def run(group: dist.ProcessGroup) -> None:
            with dist.distributed_c10d._coalescing_manager(group):
                for tensors in rows:
                    call(*tensors, group=group)

        return run

    def _parts(self) -> tuple[Tensor, Tensor, Tensor]:
        """The input as a row for each coalesced call, room for as much, and room for a rank's share of it."""
        share = self._elements // self._ranks
        rows = self.mine[:, : share * self._ranks].contiguous()
        return rows, torch.empty_like(rows), torch.empty_like(rows[:, :share]).contiguous()

    def all_reduce_coalesced(self) -> Call:
        return Call(self._coalesced(dist.all_reduce, self.mine), self._holds_sum)

    def all_gather_coalesced(self) -> Call:
        rows, out, share = self._parts()
        width = share.shape[1]
        run = self._coalesced(dist.all_gather_into_tensor, out, share.copy_(rows[:, :width]))
        return Call(
            run, lambda: torch.equal(out, torch.cat([t[:, :width].clone() for t in self._inputs()], 1))
        )

    def reduce_scatter_coalesced(self) -> Call:
        rows, _, share = self._parts()
        parts = (t.narrow(1, self._rank * share.shape[1], share.shape[1]) for t in self._inputs())
        run = self._coalesced(dist.reduce_scatter_tensor, share, rows)
        return Call(run, lambda: torch.equal(share, sum(parts, torch.zeros_like(share))))

    def reduce(self) -> Call:
        return Call(partial(dist.reduce, self.mine, 0), lambda: self._rank > 0 or self._holds_sum())

    def broadcast(self) -> Call:
        return Call(partial(dist.broadcast, self.mine, 0), lambda: torch.equal(self.mine, self._input_of(0)))

    def all_gather(self) -> Call:
        run = partial(dist.all_gather_into_tensor, self.out.flatten(), self.mine[0])
        return Call(run, partial(self._holds_rows, 0))

    def all_gather_list(self) -> Call:
        return Call(partial(dist.all_gather, list(self.out), self.mine[0]), partial(self._holds_rows, 0))

    def gather(self) -> Call:
        run = partial(dist.gather, self.mine[0], list(self.out) if self._rank == 0 else None, 0)
        return Call(run, lambda: self._rank > 0 or self._holds_rows(0))

    def scatter(self) -> Call:
        run = partial(dist.scatter, self.out[0], list(self.mine) if self._rank == 0 else None, 0)
        return Call(run, lambda: torch.equal(self.out[0], self._input_of(0)[self._rank]))

    def reduce_scatter(self) -> Call:
        return Call(partial(dist.reduce_scatter_tensor, self.out[0], self.mine.flatten()), self._holds_my_sum)

    def reduce_scatter_list(self) -> Call:
        return Call(partial(dist.reduce_scatter, self.out[0], list(self.mine)), self._holds_my_sum)

    def all_to_all(self) -> Call:
        run = partial(dist.all_to_all_single, self.out, self.mine)
        return Call(run, partial(self._holds_rows, self._rank))

    def all_to_all_uneven(self) -> Call:
        """Pairs of ranks exchange either half a row or a whole one."""
        lengths = [self._elements >> (self._rank + peer) % 2 for peer in range(self._ranks)]
        sent = torch.cat([row[:length] for row, length in zip(self.mine, lengths, strict=True)])
        out = torch.empty_like(sent)
        rows = (tensor[self._rank, :length] for tensor, length in zip(self._inputs(), lengths, strict=True))
        run = partial(dist.all_to_all_single, out, sent, lengths, lengths)
        return Call(run, lambda: all(map(torch.equal, out.split(lengths), rows)))

    def send_recv(self) -> Call:
        """There and back, in each pair of neighbours."""
        peer = self._rank ^ 1
        steps = [(dist.send, self.mine), (dist.recv, self.out)][:: -1 if self._rank % 2 else 1]

        def run(group: dist.ProcessGroup) -> None:
            for step, tensor in steps if peer < self._ranks else []:
                step(tensor, peer, group)  # type: ignore[operator]

        return Call(run, lambda: peer == self._ranks or torch.equal(self.out, self._input_of(peer)))

    def batch_isend_irecv(self) -> Call:
        """Round a ring."""
        after, before = (self._rank + 1) % self._ranks, (self._rank - 1) % self._ranks

        def run(group: dist.ProcessGroup) -> None:
            send = dist.P2POp(dist.isend, self.mine, after, group)
            for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, self.out, before, group)]):
                work.wait()

        return Call(run, lambda: torch.equal(self.out, self._input_of(before)))


class Others:
    """Operations that have no size."""

    def __init__(self, device: torch.device) -> None:
        self._rank, self._ranks, self._device = dist.get_rank(), dist.get_world_size(), device
        self._objects: list[object] = [{"rank": rank, "loss": rank / 2} for rank in range(self._ranks)]
        self.mine = self._objects[self._rank]
        self.all: list[object] = [None] * self._ranks
        self._one = [self.mine]

    def barrier(self) -> Call:
        return Call(dist.barrier, lambda: True)

    def monitored_barrier(self) -> Call:
        timeout = dist.constants.default_pg_timeout
        return Call(lambda group: group.monitored_barrier(timeout), lambda: True)

    def all_reduce_sparse(self) -> Call:
        """256 rows from each rank, of an embedding of width 128."""
        rows = torch.arange(256, device=self._device)[None] * (self._rank + 1)
        with torch.sparse.check_sparse_tensor_invariants():
            mine = torch.sparse_coo_tensor(rows, rows.new_ones(256, 128).float(), (256 * self._ranks, 128))

        def run(group: dist.ProcessGroup) -> None:
            total[0] = mine.clone()
            dist.all_reduce(total[0], group=group)

        total = [mine]
        return Call(run, lambda: bool(total[0].sum() == 256 * 128 * self._ranks))

    def all_gather_object(self) -> Call:
        return Call(partial(dist.all_gather_object, self.all, self.mine), lambda: self.all == self._objects)

    def gather_object(self) -> Call:
        run = partial(dist.gather_object, self.mine, self.all if self._rank == 0 else None, 0)
        return Call(run, lambda: self._rank > 0 or self.all == self._objects)

    def broadcast_object_list(self) -> Call:
        return Call(partial(dist.broadcast_object_list, self._one, 0), lambda: self._one == self._objects[:1])

    def scatter_object_list(self) -> Call:
        run = partial(dist.scatter_object_list, self.all, self._objects, 0)
        return Call(run, lambda: self.all[0] == self.mine)

    def send_object_list(self) -> Call:
        """There and back, in each pair of neighbours."""
        peer = self._rank ^ 1
        steps = [(dist.send_object_list, [self.mine]), (dist.recv_object_list, self._one)]

        def run(group: dist.ProcessGroup) -> None:
            for step, objects in steps[:: -1 if self._rank % 2 else 1] if peer < self._ranks else []:
                step(objects, peer, group)  # type: ignore[operator]

        return Call(run, lambda: peer == self._ranks or self._one == [self._objects[peer]])


def operations_of(kind: type) -> tuple[str, ...]:
    return tuple(name for name in vars(kind) if not name.startswith("_"))
