import math
import random

import crossdock
import pytest
import torch
import torch.distributed as dist
from reference import assert_equal, check_collectives, finish, values
from torch.distributed import ReduceOp

# On both sides of each algorithm's limits, with lengths that are no multiple of a vector.
SIZES = [0, 1, 3, 32, 33, 1000, 2048, 2049, 16384, 16385, 70001, 300_000]


def each_size(me, async_op, sizes=SIZES):
    for step, elements in enumerate(sizes):
        check_collectives(me, elements, [torch.float32, torch.bfloat16, torch.int8][step % 3], step, async_op)


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("ranks", [1, 2, 3, 5, 8])
def test_sizes(run, ranks, async_op):
    run(each_size, ranks, async_op)


@pytest.mark.parametrize("ranks", [17, 24])
def test_more_ranks_than_cores(run, ranks):
    run(each_size, ranks, False, [1, 1000, 20001], num_sms=2)


def test_settings(run, options):
    run(each_size, 3, False, [5, 4096, 16385, 600_000], **options)


FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]


def each_reduction(me, elements):
    for dtype in [*FLOATS, *INTEGERS, torch.complex64]:
        inputs = [values(me, rank, elements, dtype, bound=4) for rank in range(me.size)]
        for op, fold in list(FOLDS.items())[: 1 if dtype.is_complex else 4 if dtype in FLOATS else 7]:
            result = inputs[me.rank].clone()
            dist.all_reduce(result, op)
            assert_equal(result, fold(fold(inputs[0], inputs[1]), inputs[2]))
        if dtype in FLOATS:
            average, scaled = inputs[me.rank] * 3, inputs[me.rank].clone()
            dist.all_reduce(average, ReduceOp.AVG)
            dist.all_reduce(scaled, dist._make_nccl_premul_sum(0.5))
            assert_equal(average, sum(inputs))
            assert_equal(scaled, sum(inputs) / 2)


@pytest.mark.parametrize("elements", [7, 70001])
def test_reduce_ops_and_dtypes(run, elements):
    run(each_reduction, 3, elements)


def rounding(me, dtype, elements):
    inputs = []
    for rank in range(me.size):
        bits = torch.randint(-(2**15), 2**15, (elements,), generator=torch.Generator().manual_seed(rank))
        inputs.append(bits.to(torch.int16).view(dtype).to(me.device))
    result = inputs[me.rank].clone()
    dist.all_reduce(result)
    partials = [sum(inputs[rank].float() for rank in ranks).to(dtype) for ranks in me.by_host()]
    expected = sum(partial.float() for partial in partials).to(dtype)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("elements", [60, 200_000])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_short_floats_add_in_float32_in_rank_order_on_each_host(run, dtype, elements):
    run(rounding, 3, dtype, elements)


def rare_dtypes(me):
    eighths = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
    for dtype in eighths:
        # Every finite pair, and so every rounding. The results of e4m3fn saturate.
        numbers = torch.arange(256, dtype=torch.uint8).view(dtype).float()
        numbers = numbers[numbers.isfinite()].to(me.device)
        inputs = numbers.repeat(len(numbers)), numbers.repeat_interleave(len(numbers))
        for op, fold in list(FOLDS.items())[:4]:
            result = inputs[me.rank].to(dtype)
            dist.all_reduce(result, op)
            exact = fold(*inputs).clamp(-448, 448) if dtype == torch.float8_e4m3fn else fold(*inputs)
            torch.testing.assert_close(
                result.float(), exact.to(dtype).float(), rtol=0, atol=0, equal_nan=True
            )
        for op, expected in [(ReduceOp.AVG, 3), (dist._make_nccl_premul_sum(0.25), 1.5), (ReduceOp.MAX, 4)]:
            result = torch.tensor([2 + 2 * me.rank, math.nan], device=me.device).to(dtype)
            dist.all_reduce(result, op)
            assert result[0].item() == expected
            assert math.isnan(result[1].item())
    for bits, dtype in [(16, torch.uint16), (32, torch.uint32), (64, torch.uint64)]:
        top = 2**bits - 1
        cases = {ReduceOp.SUM: 2, ReduceOp.MIN: 3, ReduceOp.MAX: top, ReduceOp.BXOR: top - 3}
        for op, expected in (cases | ({ReduceOp.AVG: top // 2 + 2} if bits < 64 else {})).items():
            result = torch.tensor([[3, top][me.rank]], dtype=dtype).to(me.device)
            dist.all_reduce(result, op)
            assert result.item() == expected


def test_8_bit_floats_and_unsigned_integers(run):
    run(rare_dtypes, 2)


def large_averages(me):
    for dtype, value in [
        (torch.int8, 100),
        (torch.uint8, 250),
        (torch.int32, 2**31 - 1),
        (torch.float16, 49152),
    ]:
        tensor = torch.full((me.size * 5,), value, dtype=dtype, device=me.device)
        part = torch.empty_like(tensor[:5])
        dist.reduce_scatter_tensor(part, tensor, ReduceOp.AVG)
        dist.all_reduce(tensor, ReduceOp.AVG)
        assert {*tensor.tolist(), *part.tolist()} == {value}


def test_an_average_fits_where_its_sum_does_not(run):
    run(large_averages, 3)


def nan_wins(me):
    for op in (ReduceOp.MIN, ReduceOp.MAX):
        tensor = torch.ones(me.size, device=me.device)
        tensor[me.rank] = math.nan
        dist.all_reduce(tensor, op)
        assert tensor.isnan().all()


def test_min_and_max_keep_nan(run):
    run(nan_wins, 3)


def lists_and_roots(me, base, async_op):
    everyone = range(me.size)

    def message(sender, receiver, length):
        return values(me, sender, length, step=receiver)

    def blank(length):
        return torch.empty(length, device=me.device)

    outputs = [blank(base * rank) for rank in everyone]
    finish(dist.all_gather(outputs, message(me.rank, 0, base * me.rank), async_op=async_op))
    assert_equal(torch.cat(outputs), torch.cat([message(rank, 0, base * rank) for rank in everyone]))

    output = blank(base * me.rank)
    finish(dist.reduce_scatter(output, [message(me.rank, r, base * r) for r in everyone], async_op=async_op))
    assert_equal(output, sum(message(rank, me.rank, base * me.rank) for rank in everyone))

    # Some pairs are empty, some short and some long, and one rank has only short ones.
    def length(sender, receiver):
        return 3 if 0 in (sender, receiver) else [base * 3, 0, 5][(sender + 2 * receiver) % 3]

    inputs = [message(me.rank, rank, length(me.rank, rank)) for rank in everyone]
    expected = [message(rank, me.rank, length(rank, me.rank)) for rank in everyone]
    outputs = [torch.empty_like(tensor) for tensor in expected]
    finish(dist.all_to_all(outputs, inputs, async_op=async_op))
    assert_equal(torch.cat(outputs), torch.cat(expected))
    flat = torch.empty_like(torch.cat(expected))
    splits = [len(t) for t in expected], [len(t) for t in inputs]
    finish(dist.all_to_all_single(flat, torch.cat(inputs), *splits, async_op=async_op))
    assert_equal(flat, torch.cat(expected))

    root, at_root = 1, me.rank == 1
    parts = [message(rank, 0, base) for rank in everyone]
    outputs = [blank(base) for _ in everyone]
    finish(dist.gather(parts[me.rank], outputs if at_root else None, root, async_op=async_op))
    output, reduced = blank(base), parts[me.rank].clone()
    finish(dist.scatter(output, parts if at_root else None, root, async_op=async_op))
    finish(dist.reduce(reduced, root, async_op=async_op))
    assert_equal(output, parts[me.rank])
    assert_equal(reduced, sum(parts) if at_root else parts[me.rank])
    if at_root:
        assert_equal(torch.cat(outputs), torch.cat(parts))


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("base", [2, 50001, 400_003])
def test_lists_uneven_sizes_and_roots(run, base, async_op):
    run(lists_and_roots, 4, base, async_op)


def coalesced_and_single(me):
    def parts(rank):
        return [values(me, rank, 3), values(me, rank, (70001, 2), step=1)]

    outputs = [[torch.empty_like(part) for part in parts(0)] for _ in range(me.size)]
    dist.all_gather_coalesced(outputs, parts(me.rank), async_op=True).wait()
    torch.testing.assert_close(outputs, [parts(rank) for rank in range(me.size)], rtol=0, atol=0)
    with pytest.raises(ValueError, match="must have 1 tensors, like input_tensor_list, not 2"):
        dist.all_gather_coalesced(outputs, parts(me.rank)[:1])

    if hasattr(dist, "gather_single"):
        output = torch.empty(3 * me.size, device=me.device) if me.rank == 1 else None
        dist.gather_single(parts(me.rank)[0], output, 1)
        if me.rank == 1:
            assert_equal(output, torch.cat([parts(rank)[0] for rank in range(me.size)]))


def test_coalesced_all_gather_and_gather_into_one_tensor(run):
    run(coalesced_and_single, 3)


def many_at_once(me):
    """Short neighbours of one dtype are packed together."""
    group = dist.group.WORLD
    cases = [(5, torch.float32), (0, torch.float32), (999, torch.float32), (200_000, torch.float32)]
    cases += [(7 + length, torch.int8) for length in range(40)] + [
        (1, torch.bfloat16),
        (4096, torch.bfloat16),
    ]
    inputs = [
        [values(me, rank, (me.size, length), dtype, step) for rank in range(me.size)]
        for step, (length, dtype) in enumerate(cases)
    ]
    # Strided on one rank only.
    mine = [each[me.rank].t().contiguous().t() if me.rank == 1 else each[me.rank] for each in inputs]
    parts = [torch.empty_like(tensor[0]) for tensor in mine]
    group.reduce_scatter_tensor_coalesced(parts, mine, dist.ReduceScatterOptions()).wait()
    gathered = [torch.empty_like(tensor) for tensor in mine]
    group.allgather_into_tensor_coalesced(gathered, parts).wait()
    totals = [tensor.clone() for tensor in mine]
    for first, end in [(0, 4), (4, 9), (9, 44)]:
        dist.all_reduce_coalesced(totals[first:end])
    for tensor, each in [*zip(gathered, inputs, strict=True), *zip(totals[:44], inputs, strict=False)]:
        assert_equal(tensor, sum(each))

    with pytest.raises(crossdock.Error, match="5 elements in 2 tensors whose sizes"):
        dist.all_reduce_coalesced(list(parts[0].split([2, 3] if me.rank else [3, 2])))
        crossdock.check()


def test_coalesced_calls(run):
    run(many_at_once, 3)


def sparse(me):
    def of(rank, shape, sparse_dims):
        """With repeats, and empty on rank 0."""
        indices = values(me, rank, (sparse_dims, 40 * rank), torch.int64).abs() % 5
        return torch.sparse_coo_tensor(
            indices, values(me, rank, (40 * rank, *shape[sparse_dims:]), step=1), shape
        )

    for step, form in enumerate([((5,), 1), ((5, 6, 2), 2), ((7, 3000), 1)]):
        tensor = of(me.rank, *form)
        finish(dist.all_reduce(tensor, async_op=step == 1))
        assert tensor.is_coalesced()
        assert_equal(tensor.to_dense(), sum(of(rank, *form).to_dense() for rank in range(me.size)))

    with pytest.raises(crossdock.Error, match=r"rank 0 .* has \[5\] .* but rank 2 .* has \[6\]"):
        dist.all_reduce(of(me.rank, (5 + me.rank // 2,), 1))
    with pytest.raises(ValueError, match="only op sum"):
        dist.all_reduce(of(me.rank, (5,), 1), ReduceOp.MAX)

    embedding = torch.nn.Embedding(9, 4, sparse=True, device=me.device)
    parallel = torch.nn.parallel.DistributedDataParallel(embedding)
    parallel(torch.tensor([8, me.rank], device=me.device)).sum().mul(me.size).backward()
    assert embedding.weight.grad.to_dense()[:, 0].tolist() == [1, 1, 1, 0, 0, 0, 0, 0, 3]


def test_sparse_all_reduce(run):
    run(sparse, 3)


def awkward_tensors(me, elements):
    inputs = [values(me, rank, (me.size, elements), torch.bfloat16) for rank in range(me.size)]
    mine, total = inputs[me.rank], sum(inputs)

    def misaligned(tensor):
        padded = torch.full((tensor.numel() + 16,), 99, dtype=tensor.dtype, device=me.device)
        inner = padded[1 + me.rank :][: tensor.numel()].view_as(tensor)
        return inner.copy_(tensor), padded

    tensor, padded = misaligned(mine)
    dist.all_reduce(tensor)
    assert_equal(tensor, total)
    assert (padded == 99).sum() == 16
    tensor, padded = misaligned(mine)
    dist.all_gather_into_tensor(tensor.flatten(), tensor[me.rank])
    assert_equal(tensor, torch.stack([inputs[rank][rank] for rank in range(me.size)]))
    assert (padded == 99).sum() == 16

    # Strides may differ by rank.
    tensor = mine.t().contiguous().t() if me.rank else mine.clone()
    dist.all_reduce(tensor.requires_grad_(), async_op=True).wait()
    assert_equal(tensor.detach(), total)

    tensor = mine.clone()
    dist.reduce_scatter_tensor(tensor[me.rank], tensor.flatten())
    assert_equal(tensor[me.rank], total[me.rank])
    tensor = mine.clone()
    dist.reduce_scatter_tensor(tensor[0], tensor.flatten())
    assert_equal(tensor[0], total[me.rank])
    tensor = mine.clone()
    dist.all_to_all_single(tensor, tensor)
    assert_equal(tensor, torch.stack([other[me.rank] for other in inputs]))

    # In place, with nothing for itself.
    def only(peer):
        return [me.size * (rank == peer % me.size) for rank in range(me.size)]

    tensor = mine.clone()
    dist.all_to_all_single(tensor, tensor, only(me.rank - 1), only(me.rank + 1))
    assert_equal(tensor, inputs[me.rank - 1])

    with torch.inference_mode():
        tensor = mine.t().contiguous().t()
        dist.broadcast(tensor, 0, async_op=True).wait()
        assert_equal(tensor, inputs[0])


@pytest.mark.parametrize("elements", [9, 100_003])
def test_misaligned_strided_and_overlapping_tensors(run, elements):
    run(awkward_tensors, 3, elements)


def objects(me):
    def mine(rank):
        return {"rank": rank, "text": "é" * 3000 * rank}

    everything = [mine(rank) for rank in range(me.size)]
    with torch.device(me.device):
        gathered = [None] * me.size
        dist.all_gather_object(gathered, mine(me.rank))
        assert gathered == everything

    shared = [mine(me.rank), me.rank]
    dist.broadcast_object_list(shared, 2)
    assert shared == [mine(2), 2]
    gathered = [None] * me.size if me.rank == 1 else None
    dist.gather_object(mine(me.rank), gathered, 1)
    assert gathered == (everything if me.rank == 1 else None)
    received = [None]
    dist.scatter_object_list(received, everything if me.rank == 0 else None, 0)
    assert received == [mine(me.rank)]


def test_objects(run):
    run(objects, 3)


def barrier(me, folder):
    dist.all_reduce(torch.ones(1, device=me.device))
    for step in range(20):
        me.dawdle()
        (folder / f"{step}-{me.rank}").touch()
        finish(dist.barrier(async_op=step % 2 == 1))
        assert len(list(folder.glob(f"{step}-*"))) == me.size


def test_barrier(run, tmp_path):
    run(barrier, 4, tmp_path)


def random_program(me, seed):
    memberships = [[0, 1, 2, 3], [0, 1], [2, 3], [1, 2, 3], [2]]
    groups = [dist.new_group(members) for members in memberships]
    choose = random.Random(seed)
    for step in range(25):
        which = choose.randrange(len(groups))
        elements = int(2 ** choose.uniform(0, 17))
        dtype = choose.choice([torch.float32, torch.float16, torch.int64, torch.int16])
        async_op = choose.random() < 0.5
        if me.rank in memberships[which]:
            check_collectives(me, elements, dtype, step, async_op, groups[which])


@pytest.mark.parametrize("seed", range(2))
def test_random_programs_on_subgroups(run, seed):
    run(random_program, 4, seed)


def many_in_flight(me):
    lengths = [10, 300_000, 1, 40_000] * 8
    tensors = [values(me, me.rank, length, step=step) for step, length in enumerate(lengths)]
    works = []
    for step, tensor in enumerate(tensors):
        me.dawdle()
        works.append(dist.all_reduce(tensor, async_op=step % 3 != 0))
    futures = [work.get_future().then(lambda done: done.value()[0] * 2) for work in works[1::3]]
    for work in reversed(works):
        finish(work)
    for step, tensor in enumerate(tensors):
        assert_equal(tensor, sum(values(me, rank, len(tensor), step=step) for rank in range(me.size)))
    for future, tensor in zip(futures, tensors[1::3], strict=True):
        assert_equal(future.wait(), tensor * 2)


def test_sync_and_async_calls_keep_their_order(run):
    run(many_in_flight, 3)


def bytes_sent(me):
    def sent_by(call, *arguments):
        before = crossdock.stats()["peer_bytes_sent"]
        call(*arguments)
        return crossdock.stats()["peer_bytes_sent"] - before

    whole = torch.ones(me.size * 2**20, dtype=torch.int8, device=me.device)
    part = whole[: 2**20].clone()
    least = (me.size - 1) * 2**20
    assert sent_by(dist.all_reduce, whole) == pytest.approx(2 * least, rel=0.02)
    assert sent_by(dist.all_gather_into_tensor, whole, part) == least
    assert sent_by(dist.reduce_scatter_tensor, part, whole) == least
    assert sent_by(dist.all_to_all_single, whole.clone(), whole) == least
    assert sent_by(dist.broadcast, part, 0) == (least if me.rank == 0 else 0)
    assert sent_by(dist.all_reduce, part[:20]) == 20 * (me.size - 1)


def test_links_carry_the_minimum(run_on):
    run_on(bytes_sent, "aaaa")


def bad_arguments(me):
    def ones(length, dtype=torch.float32):
        return torch.ones(length, dtype=dtype, device=me.device)

    with pytest.raises(ValueError, match="input has 4 elements, but its part of the output has 3"):
        dist.all_gather_into_tensor(ones(6), ones(4))
    with pytest.raises(ValueError, match="input has 5 elements, which 2 ranks cannot share"):
        dist.reduce_scatter_tensor(ones(2), ones(5))
    with pytest.raises(ValueError, match=r"input_split_sizes must be 2 sizes that add up to the 4 rows"):
        dist.all_to_all_single(ones(4), ones(4), [2, 2], [5, -1])
    with pytest.raises(TypeError, match="one dtype"):
        dist.all_gather_into_tensor(ones(4), ones(2, torch.int32))
    with pytest.raises(TypeError, match="band"):
        dist.all_reduce(ones(4), ReduceOp.BAND)
    with pytest.raises(ValueError, match="one tensor for each of the 2 ranks"):
        dist.all_gather([ones(1)], ones(1))
    check_collectives(me, 4)


def test_bad_arguments_leave_the_group_usable(run):
    run(bad_arguments, 2)
