"""Inputs that any rank can make for any other, and the results that plain PyTorch gives for them."""

import math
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
    capacity: str | None = None  # "tight" or "ample"
    align: int = 1
    per_expert: bool = False
    placement: list | None = None  # for each expert, a list of ranks
    async_op: bool = False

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
        self.ep = crossdock.ExpertParallel(case.experts, group, placement=case.placement)
        self.ids = case.ids(me, me.rank)
        self.x = case.per_token(me, me.rank, case.hidden, 0).requires_grad_()
        self.weights = self.weights_of(me.rank).requires_grad_()
        self.columns = torch.arange(case.out_hidden or case.hidden, device=me.device) % max(case.hidden, 1)

    def weights_of(self, rank):
        return self.case.per_token(self.me, rank, self.case.top_k, 1, torch.float32, bound=1)

    def expected(self, per_token):
        """Each row's expert among this rank's, and its row of `per_token(rank)` or its slot of a 3-D one."""
        case, local = self.case, self.ep.local_experts
        experts, rows = [], []
        for position, rank in enumerate(self.members):
            ids = case.ids(self.me, rank).long()
            index = torch.full((case.experts + 1,), -1, device=ids.device)
            index[list(local)] = torch.arange(len(local), device=ids.device)
            here = index[ids] >= 0
            if case.placement:
                me = self.members.index(self.me.rank)
                turns = torch.tensor([[len(r), r.index(me) if me in r else -1] for r in case.placement]).to(
                    ids
                )[ids]
                token = torch.arange(len(ids), device=ids.device)[:, None]
                here &= (token + position) % turns[..., 0] == turns[..., 1]
            experts.append(index[ids][here])
            given = per_token(rank)
            rows.append(given[here][:, 0] if given.dim() == 3 else given[here.nonzero()[:, 0]])
        experts, order = torch.cat(experts).sort(stable=True)
        return experts, torch.cat(rows)[order]

    def send(self, x, **options):
        """Dispatches, checks all but the rows, and finds out which of those are in use."""
        me, case, local = self.me, self.case, self.ep.local_experts
        experts, weights = self.expected(lambda rank: self.weights_of(rank)[..., None])
        counts = torch.bincount(experts, minlength=len(local))
        padded = (counts + case.align - 1) // case.align * case.align
        capacity = None
        if case.capacity:
            capacity = max([1, *padded.tolist()]) if case.per_expert else padded.sum().item()
            capacity += 37 * (case.capacity == "ample")
        options.update(
            capacity=capacity, align=case.align, per_expert=case.per_expert, async_op=case.async_op
        )
        me.dawdle()
        routed = self.ep.dispatch(x, self.ids, self.weights if case.weighted else None, **options)
        routed = self.routed = routed.wait() if case.async_op else routed

        starts = (
            torch.arange(len(local)).to(counts) * capacity if case.per_expert else padded.cumsum(0) - padded
        )
        assert_equal(routed.counts, counts.int())
        assert_equal(routed.offsets, (starts + padded).int())
        self.used, self.padding = (
            torch.cat(
                [
                    counts[:0],
                    *(torch.arange(*ends).to(counts) for ends in zip(a.tolist(), b.tolist(), strict=True)),
                ]
            )
            for a, b in [(starts, starts + counts), (starts + counts, starts + padded)]
        )
        self.shape = (
            (len(local), capacity)
            if case.per_expert
            else (capacity if case.capacity else padded.sum().item(),)
        )
        self.row_experts = torch.tensor(list(local)).to(experts)[experts]
        if case.weighted:
            self.check_rows(routed.weights, weights)

    def check_rows(self, actual, expected):
        assert actual.shape == (*self.shape, *expected.shape[1:])
        flat = actual.detach().flatten(0, len(self.shape) - 1)
        assert_equal(flat[self.used], expected)
        assert not flat[self.padding].any()

    def dispatch(self):
        self.send(self.x)
        rows = self.expected(lambda rank: self.case.per_token(self.me, rank, self.case.hidden, 0))[1]
        self.check_rows(self.routed.x, rows)
        return self

    def spoil(self, values):
        """As rows, with NaN in all that are not in use."""
        rows = values.new_full((math.prod(self.shape), *values.shape[1:]), torch.nan)
        return rows.index_copy(0, self.used, values).unflatten(0, self.shape)

    def combine(self):
        routed, weights = self.routed, None
        rows = routed.x.flatten(0, -2)[self.used]
        y = self.spoil(rows[:, self.columns] * (self.row_experts % 3 - 1)[:, None].to(self.case.dtype))
        if self.case.weighted:
            weights = self.spoil(routed.weights.flatten()[self.used])
        if y.requires_grad:
            y.register_hook(self.check_padding_of_gradient)
        self.me.dawdle()
        out = self.ep.combine(y, routed, weights=weights, async_op=self.case.async_op)
        self.out = out.wait() if self.case.async_op else out

        self.plain_x = self.x.detach().float().requires_grad_()
        self.plain_weights = self.weights.detach().clone().requires_grad_()
        factors = (self.ids % 3 - 1) * (self.ids >= 0) * (self.plain_weights if self.case.weighted else 1)
        self.plain_out = self.plain_x[:, self.columns] * factors.sum(1, keepdim=True)
        assert_equal(self.out.detach(), self.plain_out.detach().to(self.case.dtype))
        return self

    def check_padding_of_gradient(self, gradient):
        assert not gradient.flatten(0, -2)[self.padding].any()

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
