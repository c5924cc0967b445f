"""Static shapes, padding, rows per expert, and placements."""

import random
from dataclasses import replace

import crossdock
import pytest
import torch
import torch.distributed as dist
from conftest import NEEDS_GPU
from programs import script, torchrun
from reference import Case, Layer, assert_equal, check_collectives, check_layer
from test_expert_parallel import BASE, CASES, MODELS

FORMS = [
    {"capacity": "tight"},
    {"align": 8},
    {"capacity": "ample", "align": 3},
    {"capacity": "tight", "per_expert": True},
    {"capacity": "ample", "per_expert": True, "align": 4},
]


def each_case(me, cases, forms):
    for case in cases:
        for form in forms:
            check_layer(me, replace(case, **form))


@pytest.mark.parametrize("form", FORMS, ids=lambda form: " ".join(map(str, form.values())))
def test_cases(run, form):
    # Each expert's own room would multiply the memory of these.
    left_out = ("the limits", "64 repeats", "one expert, many laps") if form.get("per_expert") else ()
    run(each_case, 4, [case for name, case in CASES.items() if name not in left_out], [form])


def test_models(run, device):
    tokens = (256, 127) if device == "cuda" else (9, 4)
    run(each_case, 3, [Case(tokens, *shape, torch.bfloat16) for shape in MODELS.values()], FORMS[2:4])


@pytest.mark.parametrize("ranks", [1, 2, 17])
def test_rank_counts(run, ranks):
    run(each_case, ranks, [replace(BASE, experts=20)], FORMS[2:3], num_sms=2)


def test_settings(run, options):
    cases = [CASES[name] for name in ("odd width", "rows wider than a slot", "many narrow tokens")]
    run(each_case, 3, cases, FORMS[2:3], **options)


def at_random(me, seed):
    choose = random.Random(seed)
    layers = []
    for step in range(12):
        experts, capacity = choose.randrange(1, 30), choose.choice([None, "tight", "ample"])
        placement = [
            sorted(choose.sample(range(me.size), choose.randint(1, me.size))) for _ in range(experts)
        ]
        case = Case(
            tokens=tuple(choose.choice([0, 1, 2, 128, 256, 700]) for _ in range(me.size)),
            hidden=choose.randrange(1, 600),
            experts=experts,
            top_k=choose.randrange(1, 9),
            routing="repeats and gaps",
            step=step,
            capacity=capacity,
            align=choose.choice([1, 1, 16]),
            per_expert=bool(capacity) and choose.random() < 0.3,
            placement=choose.choice([None, placement]),
            async_op=choose.random() < 0.5,
        )
        layers.append(Layer(me, case).dispatch())
        check_collectives(me, 5, step=step)
    choose.shuffle(layers)
    for layer in layers:
        layer.combine().backward()


@pytest.mark.parametrize("seed", range(3))
def test_all_forms_interleave(run, seed):
    run(at_random, 3, seed)


def at_worst(me, options):
    ep = crossdock.ExpertParallel(7)
    x = torch.ones(5, 8, device=me.device)
    capacity = ep.max_rows(5, 2, **options)
    for first in (0, 3, 5):
        ids = torch.tensor([first, first + 1], device=me.device).expand(5, 2)
        routed = ep.dispatch(x, ids, capacity=capacity, **options)
        assert_equal(ep.combine(routed.x, routed, weights=None), 2 * x)
    return capacity


@pytest.mark.parametrize(
    ("options", "capacities"),
    [({}, [30] * 3), ({"align": 8}, [48, 40, 40]), ({"align": 8, "per_expert": True}, [16] * 3)],
)
def test_max_rows_suffices_at_worst(run_on, options, capacities):
    assert run_on(at_worst, "aaa", options) == capacities


def refused(me, what):
    ep = crossdock.ExpertParallel(2 * me.size)
    x = torch.ones(6, 8, device=me.device)
    ids = torch.tensor([0, 2], device=me.device).repeat(6, 1)
    options = {"capacity": 17 if me.rank == 1 else 40}
    if what == "id" and me.rank == 1:
        ids[4, 1] = ep.num_experts
    elif what == "padding":
        options = {"capacity": 20 if me.rank == 1 else 40, "align": 8}
    options["per_expert"] = what == "expert"
    with pytest.raises(crossdock.Error) as caught:
        routed = ep.dispatch(x, ids, **options)
        assert not routed.offsets.any() and not routed.counts.any()
        assert ep.combine(routed.x, routed, weights=None).isnan().all()
        crossdock.check()
    crossdock.check()
    check_layer(me, replace(BASE, capacity="tight"))
    return caught.value.ranks, str(caught.value)


@pytest.mark.parametrize(
    ("what", "words"),
    [
        ("rows", "needs a capacity of 18 on rank 1"),
        ("expert", "needs a capacity of 18 on rank 1"),
        ("padding", "needs a capacity of 24 on rank 1"),
        ("id", "topk_ids[4, 1] is 6 on rank 1"),
    ],
)
def test_all_ranks_hear_of_a_refusal_and_go_on(run, what, words):
    for ranks, message in run(refused, 3, what):
        assert ranks == [1] and words in message


@pytest.mark.without_mps
@NEEDS_GPU
def test_by_default_no_cuda_work_follows_an_overflow(tmp_path):
    source = """
        import torch, crossdock
        device = crossdock.init()
        ep = crossdock.ExpertParallel(2)
        x = torch.zeros(4, 8, device=device)
        routed = ep.dispatch(x, x[:, :1].int(), capacity=7)
        print("consumed", routed.counts.tolist())
    """
    process = torchrun(2, script(tmp_path, source), cwd=tmp_path)
    assert process.returncode != 0 and "consumed" not in process.stdout
    assert "needs a capacity of 8 on rank 0" in process.stderr


def failing(me):
    crossdock.reserve()
    if me.rank == 0:
        return dist.all_reduce(torch.ones(1, device=me.device))
    x, ids = torch.ones(4, 8, device=me.device), torch.ones(4, 1, device=me.device).int()
    routed = crossdock.ExpertParallel(4).dispatch(x, ids, capacity=9)
    return routed.offsets.tolist(), routed.counts.tolist(), routed.x.isnan().all().item()


def test_a_failed_dispatch_has_no_rows_by_its_counts(run_cuda):
    assert run_cuda(failing, 2)[1] == ([0, 0], [0, 0], True)


def replaying(me):
    """Ranks replay different graphs, or make the same calls eagerly."""
    ep = crossdock.ExpertParallel(16)
    capacity = ep.max_rows(128, 4)

    def layer(x, ids, calls):
        for _ in range(calls):
            routed = ep.dispatch(x, ids, ids.float() % 2, capacity=capacity)
            x = ep.combine(routed.x, routed, weights=routed.weights)
        return x

    crossdock.reserve()
    graphs = {}
    for tokens in (1, 2, 8, 128):
        for calls in (1, 2):
            x, ids = (
                torch.zeros(tokens, 512, device=me.device),
                torch.zeros(tokens, 4, device=me.device).long(),
            )
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                graphs[tokens, calls] = graph, x, ids, layer(x, ids, calls)
    together, alone = random.Random(0), random.Random(me.rank)
    for step in range(1000):
        tokens, calls = alone.choice([1, 2, 8, 128]), together.choice([1, 2])
        graph, x, ids, out = graphs[tokens, calls]
        case = Case((tokens,), 512, 16, 4, step=step)
        x.copy_(case.per_token(me, me.rank, 512, 0))
        ids.copy_(case.ids(me, me.rank))
        if alone.random() < 0.3:
            out = layer(x, ids, calls)
        else:
            graph.replay()
        assert_equal(out, x * (ids % 2).sum(1, keepdim=True) ** calls)
        if together.random() < 0.1:
            dist.all_reduce(x[0, :1].clone())
    # The ranks' hosts have now counted different numbers of dispatches.
    check_layer(me, BASE)


def test_graphs_replay_with_new_routings_among_eager_calls(run_cuda):
    run_cuda(replaying, 3)


def replaying_after_a_new_placement(me):
    ep = crossdock.ExpertParallel(2, placement=[1, 0])
    x, ids = torch.ones(4, 128, device=me.device), torch.zeros(4, 1, device=me.device).long()
    ep.dispatch(x, ids, capacity=8)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        routed = ep.dispatch(x, ids, capacity=8, quantize="fp8", scale_format="power_of_two")
    ep.place([0, 1])
    for value in (2, 3):
        # Takes the memory of the first placement's table, if that is free.
        assert ep.dispatch(x, ids).counts.tolist() == [8 * (me.rank == 0)]
        x.fill_(value)
        graph.replay()
        rows = 8 * (me.rank == 1)
        assert routed.counts.tolist() == [rows]
        assert_equal(routed.x[:rows], x.repeat(2, 1)[:rows])


def test_a_graph_keeps_its_placement_and_its_rows_follow_each_replay(run_cuda):
    run_cuda(replaying_after_a_new_placement, 2)


def rebalancing(me):
    case = Case((60,), 16, 5, 2)
    layer = Layer(me, case).dispatch()
    load = sum(torch.bincount(case.ids(me, rank).flatten(), minlength=5) for rank in range(me.size))
    assert_equal(layer.ep.load(layer.routed.counts), load)
    for placement, held in [
        ({0: (2, 0, 1), 1: 0, 2: 0, 3: [0], 4: 2}, [[0, 1, 2, 3], [0], [0, 4]]),
        (torch.tensor([1, 1, 1, 0, 1]), [[3], [0, 1, 2, 4], []]),
        (None, [[0, 1], [2, 3], [4]]),
    ]:
        layer.ep.place(placement)
        assert list(layer.ep.local_experts) == held[me.rank]
        assert_equal(layer.ep.load(layer.ep.dispatch(layer.x, layer.ids).counts), load)
    layer.combine().backward()


def test_a_placement_changes_between_steps_and_spares_older_routings(run):
    run(rebalancing, 3)


def bad_options(me):
    ep = crossdock.ExpertParallel(2)
    x, ids = torch.ones(3, 8, device=me.device), torch.ones(3, 1, device=me.device).long()
    for kind, message, options in [
        (ValueError, "capacity must be from 0 to", {"capacity": -1}),
        (ValueError, "capacity must be from 0 to", {"capacity": 2**31}),
        (TypeError, "capacity must be an int, not float", {"capacity": 2.5}),
        (ValueError, "align must be from 1 to 4096, not 0", {"align": 0}),
        (ValueError, "per_expert=True needs a capacity", {"per_expert": True}),
        (ValueError, "quantize must be 'fp8' or None", {"quantize": "int8"}),
        (ValueError, "scale_format must be one of float32, power_of_two, ue8m0", {"scale_format": "e8"}),
        (ValueError, "scale_format is for quantize", {"scale_format": "ue8m0"}),
        (ValueError, "no scales to be column-major", {"column_major_scales": True}),
    ]:
        with pytest.raises(kind, match=message):
            ep.dispatch(x, ids, **options)
    for kind, message, placement in [
        (ValueError, "an entry for each of the experts 0 to 1", [0]),
        (ValueError, "an entry for each of the experts 0 to 1", {0: 0, 2: 0}),
        (ValueError, r"placement\[1\] must have ranks of the group, from 0 to 1", [0, 2]),
        (ValueError, r"placement\[0\] must have ranks", [[], 0]),
        (TypeError, r"placement\[0\] must be a rank or several", [0.5, 0]),
    ]:
        with pytest.raises(kind, match=message):
            ep.place(placement)
    routed = ep.dispatch(x, ids, capacity=6, per_expert=True)
    with pytest.raises(ValueError, match=r"y must have 3 dimensions and begin with \[1, 6\]"):
        ep.combine(routed.x[0], routed, weights=None)
    assert_equal(ep.combine(routed.x, routed, weights=None), x)


def test_bad_options_are_named_and_leave_the_group_usable(run_on):
    run_on(bad_options, "aa")


def over_gloo(me):
    me.join("cpu:gloo,cuda:gloo")
    pair = dist.new_group([0, 2])
    check_layer(me, BASE)
    if me.rank != 1:
        check_layer(me, replace(BASE, capacity="tight"), pair)
        crossdock.check(pair)
    ep = crossdock.ExpertParallel(3, dist.group.WORLD)
    dist.destroy_process_group()
    with pytest.raises(RuntimeError, match="has been destroyed"):
        ep.dispatch(torch.ones(1, 4, device=me.device), torch.zeros(1, 1, dtype=torch.long, device=me.device))


def test_any_process_group_will_do(run):
    run(over_gloo, 3, join=None)


def aborting_gloo(me):
    me.join("gloo")
    group = dist.new_group()
    ep = crossdock.ExpertParallel(2, group)
    tokens = torch.ones(1, 4), torch.zeros(1, 1, dtype=torch.long)
    ep.dispatch(*tokens)
    dist.barrier()
    if me.rank == 1:
        dist.distributed_c10d._abort_process_group(group)
    with pytest.raises(crossdock.Error, match=r"rank 1 .*aborted the group"):
        ep.dispatch(*tokens)
    dist.barrier()


def test_aborting_another_backends_group_aborts_ours(run_cpu):
    run_cpu(aborting_gloo, 2, join=None)
