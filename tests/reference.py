"""Inputs that any rank can make for any other, and the results that plain PyTorch gives for them."""

from dataclasses import dataclass

import crossdock
import torch
import torch.distributed as dist


def values(me, rank, shape, dtype=torch.float32, step=0, bound=8):
    """Small whole numbers, so that sums are exact in any order and every element can be compared."""
    generator = torch.Generator(me.device).manual_seed(1000 * step + rank)
    shape = (shape,) if isinstance(shape, int) else shape
    return torch.randint(
        -bound, bound + 1, shape, generator=generator, device=me.device, dtype=torch.int8
    ).to(dtype)


def assert_equal(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if not torch.equal(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def finish(work):
    if work is not None:
        work.wait()


def check_collectives(me, elements, dtype=torch.float32, step=0, async_op=False, group=None):
    """Runs each main collective on `elements` per pair of ranks."""
    members = dist.get_process_group_ranks(group or dist.group.WORLD)
    size, position = len(members), members.index(me.rank)
    inputs = [values(me, rank, (size, elements), dtype, step) for rank in members]
    mine = inputs[position]
    total = torch.stack(inputs).double().sum(0).to(dtype)
    how = {"group": group, "async_op": async_op}

    def run(call, result, expected, *arguments):
        me.dawdle()
        finish(call(result, *arguments, **how))
        assert_equal(result, expected)

    run(dist.all_reduce, mine.clone(), total)
    run(dist.broadcast, mine.clone(), inputs[step % size], members[step % size])
    gathered = torch.cat([tensor[0] for tensor in inputs])
    run(dist.all_gather_into_tensor, torch.empty_like(gathered), gathered, mine[0])
    run(dist.reduce_scatter_tensor, torch.empty_like(mine[0]), total[position], mine.flatten())
    run(dist.all_to_all_single, torch.empty_like(mine), torch.stack([t[position] for t in inputs]), mine)


@dataclass
class Case:
    tokens: tuple  # per rank, repeated as needed
    hidden: int
    experts: int
    top_k: int
    dtype: torch.dtype = torch.float32
    id_dtype: torch.dtype = torch.int64
    routing: str = "distinct"
    out_hidden: int | None = None
    weighted: bool = True
    step: int = 0

    def ids(self, me, rank):
        shape = self.tokens[rank % len(self.tokens)], self.top_k
        how = {
            "generator": torch.Generator(me.device).manual_seed(77 * self.step + rank),
            "device": me.device,
        }
        if self.routing == "distinct":
            ids = torch.rand(shape[0], self.experts, **how).topk(self.top_k).indices
        elif self.routing == "repeats and gaps":
            ids = torch.randint(-self.experts // 3, self.experts, shape, **how).clamp(min=-1)
        else:
            ids = torch.full(
                shape, {"one expert": self.experts - 1, "nowhere": -1}[self.routing], device=me.device
            )
        return ids.to(self.id_dtype)

    def per_token(self, me, rank, width, salt, dtype=None, bound=2):
        shape = self.tokens[rank % len(self.tokens)], width
        return values(me, rank, shape, dtype or self.dtype, 10 * self.step + salt, bound)


class Layer:
    """One dispatch and combine, in which expert e multiplies by e % 3 - 1, with every result checked.

    All values are small whole numbers, so the checks are exact.
    """

    def __init__(self, me, case, group=None):
        self.me, self.case = me, case
        self.members = dist.get_process_group_ranks(group or dist.group.WORLD)
        self.ep = crossdock.ExpertParallel(case.experts, group)
        self.ids = case.ids(me, me.rank)
        self.x = case.per_token(me, me.rank, case.hidden, 0).requires_grad_()
        self.weights = self.weights_of(me.rank).requires_grad_()
        self.columns = torch.arange(case.out_hidden or case.hidden, device=me.device) % max(case.hidden, 1)

    def weights_of(self, rank):
        return self.case.per_token(self.me, rank, self.case.top_k, 1, torch.float32, bound=1)

    def dispatch(self):
        me, case, local = self.me, self.case, self.ep.local_experts
        me.dawdle()
        routed = self.routed = self.ep.dispatch(self.x, self.ids, self.weights if case.weighted else None)

        experts, rows, weights = [], [], []
        for rank in self.members:
            ids = case.ids(me, rank)
            here = (ids >= local.start) & (ids < local.stop)
            experts.append(ids[here].long())
            rows.append(case.per_token(me, rank, case.hidden, 0)[here.nonzero()[:, 0]])
            weights.append(self.weights_of(rank)[here])
        self.row_experts, order = torch.cat(experts).sort(stable=True)
        counts = torch.bincount(self.row_experts - local.start, minlength=len(local)).int()
        assert_equal(routed.counts, counts)
        assert_equal(routed.offsets, counts.cumsum(0, dtype=torch.int32))
        assert_equal(routed.x.detach(), torch.cat(rows)[order])
        if case.weighted:
            assert_equal(routed.weights.detach(), torch.cat(weights)[order])
        return self

    def combine(self):
        y = self.routed.x[:, self.columns] * (self.row_experts % 3 - 1)[:, None].to(self.case.dtype)
        self.me.dawdle()
        self.out = self.ep.combine(y, self.routed, weights=self.routed.weights)

        self.plain_x = self.x.detach().float().requires_grad_()
        self.plain_weights = self.weights.detach().clone().requires_grad_()
        factors = (self.ids % 3 - 1) * (self.ids >= 0) * (self.plain_weights if self.case.weighted else 1)
        self.plain_out = self.plain_x[:, self.columns] * factors.sum(1, keepdim=True)
        assert_equal(self.out.detach(), self.plain_out.detach().to(self.case.dtype))
        return self

    def backward(self):
        gradient = self.case.per_token(self.me, self.me.rank, len(self.columns), 2, bound=1)
        self.me.dawdle()
        self.out.backward(gradient)
        self.plain_out.backward(gradient.float())
        assert_equal(self.x.grad, self.plain_x.grad.to(self.case.dtype))
        if self.case.weighted:
            assert_equal(self.weights.grad, self.plain_weights.grad)


def check_layer(me, case, group=None):
    Layer(me, case, group).dispatch().combine().backward()
