import copy
import random
from dataclasses import replace

import crossdock
import pytest
import torch
import torch.distributed as dist
from reference import Case, Layer, assert_equal, check_collectives, check_layer

BASE = Case(tokens=(37, 0, 130, 1), hidden=1000, experts=10, top_k=3)

CASES = {
    "float32": BASE,
    "bfloat16": replace(BASE, dtype=torch.bfloat16, id_dtype=torch.int32),
    "float16": replace(BASE, dtype=torch.float16),
    "unweighted": replace(BASE, weighted=False),
    "odd width": replace(BASE, hidden=1001, dtype=torch.bfloat16),
    "one column": replace(BASE, hidden=1, dtype=torch.float16),
    "no columns": replace(BASE, hidden=0),
    "rows wider than a slot": replace(BASE, tokens=(5, 9), hidden=70001),
    "narrower output": replace(BASE, out_hidden=24),
    "wider output": replace(BASE, hidden=16, out_hidden=8192),
    "repeats and gaps": replace(BASE, top_k=9, routing="repeats and gaps"),
    "one expert": replace(BASE, routing="one expert"),
    "one expert, many laps": replace(BASE, tokens=(1500,), hidden=2048, top_k=1, routing="one expert"),
    "nowhere": replace(BASE, routing="nowhere"),
    "no tokens": replace(BASE, tokens=(0,)),
    "fewer experts than ranks": replace(BASE, experts=2, top_k=1),
    "the limits": replace(BASE, hidden=40, experts=4096, top_k=64, dtype=torch.bfloat16),
    "64 repeats": replace(BASE, tokens=(9,), hidden=8192, top_k=64, routing="one expert"),
    "many narrow tokens": replace(BASE, tokens=(20000, 257, 127), hidden=16),
}

# hidden, experts, top-k
MODELS = {
    "DeepSeek-V3": (7168, 256, 8),
    "Qwen3-30B-A3B": (2048, 128, 8),
    "Qwen3-235B-A22B": (4096, 128, 8),
    "Qwen3-Next": (2048, 512, 10),
    "Mixtral-8x7B": (4096, 8, 2),
    "gpt-oss-120b": (2880, 128, 4),
    "Kimi-K2": (7168, 384, 8),
    "Llama-4-Scout": (5120, 16, 1),
    "Nemotron-3-Super": (1024, 512, 22),
}


@pytest.mark.parametrize("name", CASES)
def test_cases(run, name):
    run(check_layer, 4, CASES[name])


@pytest.mark.parametrize("ranks", [1, 2, 3, 5, 17, 24])
def test_rank_counts(run, ranks):
    run(check_layer, ranks, replace(BASE, experts=20), num_sms=2)


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("model", MODELS)
def test_models(run, device, model, ranks):
    run(
        check_layer, ranks, Case((300, 257) if device == "cuda" else (33, 20), *MODELS[model], torch.bfloat16)
    )


def large_batch(me):
    check_layer(me, Case((4096,), 7168, 288, 8, torch.bfloat16))
    assert 0 < crossdock.stats()["window_bytes"] <= 64 * 2**20
    if me.device.type == "cuda":
        torch.cuda.empty_cache()


def test_a_large_batch_fits_the_same_window(run, device):
    run(large_batch, 8 if device == "cuda" else 2)


def several_cases(me):
    for name in ("bfloat16", "odd width", "rows wider than a slot", "repeats and gaps"):
        check_layer(me, CASES[name])


def test_settings(run, options):
    run(several_cases, 3, **options)


def interleaved(me, seed):
    choose = random.Random(seed)
    scripts = []
    for step in range(8):
        case = Case(
            tokens=tuple(choose.randrange(200) for _ in range(me.size)),
            hidden=choose.randrange(1, 3000),
            experts=choose.randrange(1, 40),
            top_k=choose.randrange(1, 12),
            dtype=choose.choice([torch.bfloat16, torch.float16, torch.float32]),
            routing="repeats and gaps",
            step=step,
        )
        layer = Layer(me, case)
        scripts.append([layer.dispatch, layer.combine, layer.combine, layer.backward])
    scripts.append([lambda: check_collectives(me, 30000), crossdock.release] * 2)
    while scripts:
        script = choose.choice(scripts)
        script.pop(0)()
        scripts = [script for script in scripts if script]


@pytest.mark.parametrize("seed", range(3))
def test_many_routings_replay_in_any_order(run, seed):
    run(interleaved, 3, seed)


def on_a_subgroup(me):
    group = dist.new_group([1, 3])
    if me.rank in (1, 3):
        check_layer(me, replace(BASE, tokens=(50,)), group)
    else:
        with pytest.raises(ValueError, match="group must be a process group that this rank belongs to"):
            crossdock.ExpertParallel(4, group)


def test_subgroup(run):
    run(on_a_subgroup, 4)


def local_experts(me, experts):
    ep = crossdock.ExpertParallel(experts)
    assert copy.deepcopy(ep).local_experts == ep.local_experts
    return list(ep.local_experts)


def test_experts_lie_in_blocks(run_cpu):
    assert run_cpu(local_experts, 3, 7) == [[0, 1, 2], [3, 4], [5, 6]]
    assert run_cpu(local_experts, 3, 2) == [[0], [1], []]


def rounding_order(me):
    case = Case((64,), 256, 4 * me.size, 6)
    ids = case.ids(me, me.rank)
    x = torch.randn(64, 256, device=me.device).bfloat16()
    ep = crossdock.ExpertParallel(case.experts)
    routed = ep.dispatch(x, ids)
    scales = torch.linspace(0.3, 7, case.experts, device=me.device).bfloat16()
    y = routed.x * scales[ep.local_experts].repeat_interleave(routed.counts)[:, None]
    out = ep.combine(y, routed, weights=None)

    outputs = (x[:, None] * scales[ids][..., None]).float()
    holders = ids // 4

    def partial(same):
        return sum(outputs[:, j] * same[:, j, None] for j in range(6)).bfloat16()

    total = torch.zeros_like(x, dtype=torch.float32)
    if me.spans_hosts:
        for ranks in me.by_host():
            total += sum(partial(holders == rank).float() for rank in ranks).bfloat16()
    else:
        for slot in range(6):
            same = holders == holders[:, slot, None]
            total += partial(same) * ~same[:, slot + 1 :].any(1, keepdim=True)
    assert_equal(out, total.bfloat16())


def test_partials_round_once_and_add_in_a_fixed_order(run):
    run(rounding_order, 4)


def real_valued(me, x_grad, weights_grad):
    torch.manual_seed(me.rank)
    ids = Case((50,), 0, 6, 3).ids(me, me.rank)
    # Strided, and with weights in another dtype.
    x = torch.randn(96, 50, device=me.device).t().requires_grad_(x_grad)
    weights = torch.rand(50, 6, device=me.device, dtype=torch.float64)[:, ::2].requires_grad_(weights_grad)
    scales = torch.arange(1.0, 7.0, device=me.device, requires_grad=True)
    ep = crossdock.ExpertParallel(6)
    routed = ep.dispatch(x, ids.t().contiguous().t(), weights)
    assert (routed.x.requires_grad, routed.weights.requires_grad) == (x_grad, weights_grad)
    assert routed.weights.dtype == torch.float64
    y = (routed.x * scales[ep.local_experts].repeat_interleave(routed.counts)[:, None]).tanh()
    out = ep.combine(y, routed, weights=routed.weights)
    plain = ((x[:, None] * scales[ids][..., None]).tanh() * weights[..., None].float()).sum(1)
    torch.testing.assert_close(out, plain)

    leaves = [scales] + [tensor for tensor in (x, weights) if tensor.requires_grad]
    ours, theirs = (torch.autograd.grad(result.square().sum(), leaves) for result in (out, plain))
    dist.all_reduce(ours[0])
    dist.all_reduce(theirs[0])
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("weights_grad", [False, True])
@pytest.mark.parametrize("x_grad", [False, True])
def test_gradients(run, x_grad, weights_grad):
    run(real_valued, 3, x_grad, weights_grad)


def idle_rank(me):
    x = torch.ones(5, 8, device=me.device, requires_grad=True)
    ep = crossdock.ExpertParallel(me.size)
    routed = ep.dispatch(x, torch.zeros(5, 1, dtype=torch.long, device=me.device))
    y = routed.x * 3 if me.rank == 0 else torch.empty(0, 8, device=me.device)
    ep.combine(y, routed, weights=None).sum().backward()
    assert_equal(x.grad, torch.full_like(x, 3))


def test_backward_runs_on_a_rank_with_no_rows(run):
    run(idle_rank, 3)


def bytes_sent(me):
    case = Case((100,), 512, 4 * me.size, 8)
    layer = Layer(me, case).dispatch()
    holders = [[set(row) for row in (case.ids(me, rank) // 4).tolist()] for rank in range(me.size)]
    dispatched = 2048 * sum(len(ranks - {me.rank}) for ranks in holders[me.rank])
    assert crossdock.stats()["peer_bytes_sent"] == dispatched
    layer.combine()
    returned = sum(me.rank in ranks for rank in range(me.size) if rank != me.rank for ranks in holders[rank])
    assert crossdock.stats()["peer_bytes_sent"] == dispatched + 2048 * returned


def test_a_token_crosses_to_a_rank_once(run_on):
    run_on(bytes_sent, "aaaa")


def bad_arguments(me):
    ep = crossdock.ExpertParallel(4)
    x = torch.ones(6, 8, device=me.device)
    ids = torch.ones(6, 2, dtype=torch.long, device=me.device)
    weights = torch.ones(6, 2, device=me.device)
    elsewhere = "cpu" if me.device.type == "cuda" else "meta"
    for kind, message, arguments in [
        (ValueError, r"x must have the shape \[tokens, hidden\]", (x[None], ids, weights)),
        (TypeError, "x must be bfloat16, float16 or float32, not float64", (x.double(), ids, weights)),
        (TypeError, "x must be a tensor", (None, ids, weights)),
        (ValueError, r"topk_ids must have the shape \[6, k\]", (x, ids[:5], weights)),
        (TypeError, "topk_ids must be int32 or int64, not float32", (x, weights, weights)),
        (TypeError, "topk_ids must be a tensor, not list", (x, ids.tolist(), weights)),
        (ValueError, "topk_ids must be on", (x, ids.to(elsewhere), weights)),
        (ValueError, "topk_ids must have 1 to 64 columns, not 66", (x, ids.repeat(1, 33), None)),
        (ValueError, r"topk_weights must have the shape \[6, 2\]", (x, ids, weights[:, :1])),
        (TypeError, "topk_weights must be floating point", (x, ids, ids)),
        (ValueError, "topk_weights must be on", (x, ids, weights.to(elsewhere))),
    ]:
        with pytest.raises(kind, match=message):
            ep.dispatch(*arguments)

    routed = ep.dispatch(x, ids, weights)
    rows = len(routed.x)
    with pytest.raises(ValueError, match=f"y must be a dense matrix of {rows} rows"):
        ep.combine(x[:5], routed, weights=None)
    with pytest.raises(ValueError, match="y must be on"):
        ep.combine(routed.x.to(elsewhere), routed, weights=None)
    with pytest.raises(ValueError, match=rf"weights must have the shape \[{rows}\]"):
        ep.combine(routed.x, routed, weights=weights)
    with pytest.raises(TypeError, match="weights"):
        ep.combine(routed.x, routed)
    with pytest.raises(ValueError, match="routed comes from"):
        crossdock.ExpertParallel(5).combine(routed.x, routed, weights=None)
    for experts in (0, 4097, 2.5):
        with pytest.raises((ValueError, TypeError), match="num_experts"):
            crossdock.ExpertParallel(experts)

    for bad in (4, -2, 2**32):
        spoiled = ids.clone()
        if me.rank == 1:
            spoiled[3:, 1] = bad
        with pytest.raises(
            crossdock.Error, match=rf"topk_ids\[3, 1\] is {bad} on rank 1 .* 0 to 3"
        ) as caught:
            ep.dispatch(x, spoiled, weights)
        assert caught.value.ranks == [1]
    check_layer(me, BASE)


def test_bad_arguments_are_named_and_leave_the_group_usable(run):
    run(bad_arguments, 2, on_error="exit")
