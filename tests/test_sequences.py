"""Random sequences of operations, which every rank derives from one seed, against plain PyTorch."""

import contextlib
import functools
import random
from datetime import timedelta

import crossdock
import pytest
import torch
import torch.distributed as dist
from reference import assert_equal, values
from torch.distributed import ReduceOp

STEPS = 120
GROUPS = [[0, 1, 2, 3], [0, 1, 2], [1, 3], [0, 2, 3], [0, 3], [2]]
EIGHT_BIT_FLOATS = [torch.float8_e4m3fn, torch.float8_e5m2]
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, *EIGHT_BIT_FLOATS]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
OPS = {
    **dict.fromkeys(FLOATS, ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "PREMUL_SUM")),
    **dict.fromkeys(INTEGERS, ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")),
    **dict.fromkeys([torch.complex64, torch.complex128], ("SUM", "AVG")),
    torch.bool: ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"),
}
FOLDS = {
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Step:
    """One operation's choices, which ranks share, and its tensors, whose layouts they do not."""

    def __init__(self, me, groups, streams, seed, number):
        self.me, self.rank, self.seed, self.number = me, me.rank, seed, number
        self.shared = choose = random.Random(f"{seed} {number}")
        self.own = random.Random(f"{seed} {number} {me.rank}")
        self.operation = choose.choice(OPERATIONS)
        self.members, self.group = choose.choice(groups)
        self.root = choose.choice(self.members)
        self.dtype = choose.choice(list(OPS))
        self.wide = torch.float32 if self.dtype in EIGHT_BIT_FLOATS else self.dtype  # has arithmetic
        self.op_name = choose.choice(OPS[self.dtype])
        premultiplies = self.op_name == "PREMUL_SUM"
        self.op = dist._make_nccl_premul_sum(0.5) if premultiplies else getattr(ReduceOp, self.op_name)
        self.width = choose.choice([1, 3, 8])
        self.rows = int(2 ** choose.uniform(0, 22)) // (self.width * self.dtype.itemsize)
        self.lengths = {
            (sender, receiver): choose.choice([0, 1, self.rows // 3, self.rows])
            for sender in self.members
            for receiver in self.members
        }
        self.how = {"group": self.group, "async_op": choose.random() < 0.6}
        self.buffers, self.works = [], []
        self.stream = self.own.choice(streams)
        self.due = number + self.own.choice([0, 0, 1, 2, 5])

    @contextlib.contextmanager
    def entered(self):
        try:
            with torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext():
                yield
        except Exception as error:
            raise AssertionError(
                f"seed {self.seed}, step {self.number}: {self.operation.__name__} on ranks {self.members}, "
                f"{self.rows} x {self.width} of {self.dtype}, {self.op_name}, async_op={self.how['async_op']}"
            ) from error

    def data(self, sender, part=0, rows=None, bound=8):
        shape = self.rows if rows is None else rows, self.width, 1 + self.dtype.is_complex
        drawn = values(self.me, 10 * part + sender, shape, torch.int8, STEPS * self.seed + self.number, bound)
        if self.dtype.is_complex:
            return torch.view_as_complex(drawn.float()).to(self.wide)
        return drawn[..., 0] > 0 if self.dtype == torch.bool else drawn[..., 0].to(self.wide)

    def reduction(self, part=0, rows=None):
        """This rank's input and the result. Every partial result is exact, even in float8_e5m2."""
        averages = self.op_name == "AVG"
        inputs = [self.data(rank, part, rows, 1 if averages else 2) for rank in self.members]
        if averages and self.dtype == torch.uint8:
            inputs = [tensor + 1 for tensor in inputs]  # 255 would wrap when scaled
        mine = inputs[self.members.index(self.rank)]
        result = functools.reduce(FOLDS.get(self.op_name, torch.add), inputs)
        if averages:
            return mine * len(inputs), result
        return mine, result / 2 if self.op_name == "PREMUL_SUM" else result

    def tensor(self, before, after=None):
        """A view that holds `before` and must end as `after`, or unchanged, with its surroundings intact."""
        rows, width = before.shape
        strides = self.own.choice([(width, 1), (width, 1), (2 * width, 2), (width + 1, 1), (1, rows)])
        layout = before.shape, strides, self.own.choice([0, 0, 1, 3])
        actual, expected = (self.filler(2 * before.numel() + 8).to(self.dtype) for _ in range(2))
        expected.as_strided(*layout).copy_((before if after is None else after).to(self.dtype))
        self.buffers.append((actual, expected))
        return actual.as_strided(*layout).copy_(before.to(self.dtype))

    def filler(self, *shape):
        return torch.full(shape, 12, dtype=self.wide, device=self.me.device)

    def output(self, expected):
        return self.tensor(self.filler(*expected.shape), expected)

    def finish(self):
        for work in filter(None, self.works):
            work.wait()
        for actual, expected in self.buffers:
            assert_equal(actual.to(self.wide), expected.to(self.wide))


def all_reduce(s):
    return [dist.all_reduce(s.tensor(*s.reduction()), s.op, **s.how)]


def all_reduce_coalesced(s):
    tensors = [s.tensor(*s.reduction(part, rows)) for part, rows in enumerate([s.rows, 1, s.rows // 3])]
    return [dist.all_reduce_coalesced(tensors, s.op, **s.how)]


def reduce(s):
    mine, result = s.reduction()
    return [dist.reduce(s.tensor(mine, result if s.rank == s.root else None), s.root, s.op, **s.how)]


def reduce_scatter(s):
    uneven = s.shared.random() < 0.5
    parts = {r: s.reduction(r, s.lengths[r, r] if uneven else None) for r in s.members}
    inputs = [s.tensor(mine) for mine, _ in parts.values()]
    return [dist.reduce_scatter(s.output(parts[s.rank][1]), inputs, s.op, **s.how)]


def reduce_scatter_tensor(s, part=0, rows=None):
    parts = {r: s.reduction(10 * part + r, rows) for r in s.members}
    whole = s.tensor(torch.cat([mine for mine, _ in parts.values()]))
    return [dist.reduce_scatter_tensor(s.output(parts[s.rank][1]), whole, s.op, **s.how)]


def broadcast(s):
    return [dist.broadcast(s.tensor(s.data(s.rank), s.data(s.root)), s.root, **s.how)]


def all_gather(s):
    uneven = s.shared.random() < 0.5
    parts = {r: s.data(r, rows=s.lengths[r, r] if uneven else None) for r in s.members}
    return [dist.all_gather([s.output(part) for part in parts.values()], s.tensor(parts[s.rank]), **s.how)]


def all_gather_into_tensor(s, part=0, rows=None):
    whole = s.output(torch.cat([s.data(r, part, rows) for r in s.members]))
    return [dist.all_gather_into_tensor(whole, s.tensor(s.data(s.rank, part, rows)), **s.how)]


def all_gather_coalesced(s):
    parts = {r: [s.data(r), s.data(r, 1, 5)] for r in s.members}
    outputs = [[s.output(part) for part in parts[r]] for r in s.members]
    return [dist.all_gather_coalesced(outputs, [s.tensor(part) for part in parts[s.rank]], **s.how)]


def coalescing_manager(s):
    operation = s.shared.choice([all_gather_into_tensor, reduce_scatter_tensor])
    with dist._coalescing_manager(s.group, async_ops=s.how["async_op"]) as manager:
        for part, rows in enumerate([s.rows, 1, s.rows // 3]):
            operation(s, part, rows)
    return [manager]


def gather(s):
    outputs = [s.output(s.data(r)) for r in s.members] if s.rank == s.root else None
    return [dist.gather(s.tensor(s.data(s.rank)), outputs, s.root, **s.how)]


def scatter(s):
    inputs = [s.tensor(s.data(s.root, r)) for r in s.members] if s.rank == s.root else None
    return [dist.scatter(s.output(s.data(s.root, s.rank)), inputs, s.root, **s.how)]


def all_to_all(s):
    form = s.shared.choice(["lists", "uneven", "even"])
    lengths = {} if form == "even" else s.lengths
    sent = [s.data(s.rank, r, lengths.get((s.rank, r))) for r in s.members]
    received = [s.data(r, s.rank, lengths.get((r, s.rank))) for r in s.members]
    if form == "lists":
        return [dist.all_to_all([*map(s.output, received)], [*map(s.tensor, sent)], **s.how)]
    splits = [[*map(len, received)], [*map(len, sent)]] if form == "uneven" else []
    return [
        dist.all_to_all_single(s.output(torch.cat(received)), s.tensor(torch.cat(sent)), *splits, **s.how)
    ]


def barrier(s):
    return [dist.barrier(**s.how)]


def objects(s):
    everything = {r: (r, s.number, "x" * s.lengths[r, r]) for r in s.members}
    mine, listed = everything[s.rank], list(everything.values())
    gathered, shared, scattered = [None] * len(listed), [mine], [None]
    dist.all_gather_object(gathered, mine, s.group)
    dist.broadcast_object_list(shared, s.root, s.group)
    at_root = [None] * len(listed) if s.rank == s.root else None
    dist.gather_object(mine, at_root, s.root, s.group)
    dist.scatter_object_list(scattered, at_root, s.root, s.group)
    assert (gathered, shared, scattered) == (listed, [everything[s.root]], [mine])
    return []


def transfers(s, pairs):
    """This rank's side of a few messages for each (sender, receiver), as (call, tensor, peer, tag).

    All tensors are made before any call: loading a new CUDA kernel waits for a pending irecv.
    """
    tags = [s.shared.randrange(3) for _ in range(s.shared.randint(1, 3))]
    sends, receives = [], []
    for sender, receiver in pairs:
        for index, tag in enumerate(tags if sender != receiver else []):
            message = sender, 10 * index + receiver, s.lengths[sender, receiver] if index else s.rows
            if s.rank == sender:
                sends.append((dist.isend, s.tensor(s.data(*message)), receiver, tag))
            if s.rank == receiver:
                receives.append((dist.irecv, s.output(s.data(*message)), sender, tag))
    return sends + receives if s.shared.random() < 0.5 else receives + sends


def ring(s):
    order = s.shared.sample(s.members, len(s.members))
    mine = transfers(s, zip(order, order[1:] + order[:1], strict=True))
    return [call(tensor, peer, s.group, tag) for call, tensor, peer, tag in mine]


def pair(s):
    mine = transfers(s, [(s.root, s.members[s.members.index(s.root) - 1])])
    calls = {} if s.how["async_op"] else {dist.isend: dist.send, dist.irecv: dist.recv}
    results = [calls.get(call, call)(tensor, peer, s.group, tag) for call, tensor, peer, tag in mine]
    return results if s.how["async_op"] else []


def batch_isend_irecv(s):
    mine = transfers(s, [pair for pair in s.lengths if s.root in pair or s.shared.random() < 0.5])
    batch = [dist.P2POp(call, tensor, peer, s.group, tag) for call, tensor, peer, tag in mine]
    return dist.batch_isend_irecv(batch) if batch else []


OPERATIONS = [
    *(all_reduce, all_reduce_coalesced, reduce, reduce_scatter, reduce_scatter_tensor, coalescing_manager),
    *(broadcast, all_gather, all_gather_into_tensor, all_gather_coalesced, gather, scatter, all_to_all),
    *(barrier, objects, ring, pair, batch_isend_irecv),
]


def sequence(me, seed):
    # The small window makes large messages go in pieces.
    options = crossdock.Options(on_error="raise", window_size="2MiB")
    subgroups = [dist.new_group(members, timedelta(seconds=60), pg_options=options) for members in GROUPS[1:]]
    groups = list(zip(GROUPS, [dist.group.WORLD, *subgroups], strict=True))
    streams = [torch.cuda.Stream() for _ in range(3)] if me.device.type == "cuda" else [None]
    pending = []
    for number in range(STEPS):
        step = Step(me, groups, streams, seed, number)
        if me.rank in step.members:
            with step.entered():
                me.dawdle()
                step.works = step.operation(step)
            pending.append(step)
        for step in [step for step in pending if step.due == number or number == STEPS - 1]:
            with step.entered():
                step.finish()
            pending.remove(step)


@pytest.mark.parametrize("seed", range(3))
def test_a_random_sequence_matches_the_reference(run, seed):
    run(sequence, 4, seed)
