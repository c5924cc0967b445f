"""Dispatch and combine under PyTorch's compiler, checkpoints and modes, and beside other work."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import crossdock
import pytest
import torch
import torch.distributed as dist
from crossdock import _native
from crossdock.compat import deep_ep
from reference import Case, assert_equal, check_layer, values
from test_expert_parallel import BASE
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

FORMS = {
    "exact": {},
    "capacity": {"capacity": 90, "align": 4},
    "fp8": {"quantize": "fp8", "scale_format": "ue8m0", "column_major_scales": True},
    "per expert": {"capacity": 50, "per_expert": True, "quantize": "fp8", "column_major_scales": True},
}


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "crossdock":
            self.calls.append((operator, arguments))
        return operator(*arguments, **(keywords or {}))


def inputs_of(me, step=0, tokens=12):
    case = Case((tokens,), 200, 4, 2, step=step)
    x, weights = (case.per_token(me, me.rank, width, 0).requires_grad_() for width in (200, 2))
    return x, case.ids(me, me.rank), weights


def layer(ep, options, x, ids, weights):
    routed = ep.dispatch(x * 2, ids, weights, **options)
    return ep.combine(routed.x.square(), routed, weights=routed.weights) + x


def with_gradients(function, x, ids, weights):
    out = function(x, ids, weights)
    return [out.detach(), *torch.autograd.grad(out.sum(), (x, weights))]


@contextmanager
def comparable_results():
    """opcheck compares whole results of two calls. This evens out unused rows and a routing's number."""

    def evened(function, header=None):
        def call(*arguments):
            results = function(*arguments)
            for result in results:
                if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
                    result.nan_to_num_()
            if header is not None:
                results[header][1] = 0
            return results

        return call

    # New tensors then hold NaN, or the largest integer.
    torch.use_deterministic_algorithms(True)
    try:
        with patch.multiple(
            _native, dispatch=evened(_native.dispatch, 5), combine_backward=evened(_native.combine_backward)
        ):
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def checking(me, options):
    inputs = inputs_of(me)
    with Recording() as recording:
        with_gradients(partial(layer, crossdock.ExpertParallel(4), options), *inputs)
    names = [operator.name() for operator, _ in recording.calls]
    assert names == [
        f"crossdock::{name}" for name in ("dispatch", "combine", "combine_backward", "dispatch_backward")
    ]
    for name, (operator, arguments) in zip(names, recording.calls, strict=True):
        arguments = [
            each.detach().requires_grad_("backward" not in name and each.is_floating_point())
            if isinstance(each, torch.Tensor)
            else each
            for each in arguments
        ]
        checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
        # The fourth sums every result, and PyTorch cannot sum FP8.
        checks += ["test_aot_dispatch_dynamic"] * (name != "crossdock::dispatch" or "quantize" not in options)
        with comparable_results():
            torch.library.opcheck(operator, arguments, test_utils=checks)


@pytest.mark.parametrize("form", FORMS)
def test_opcheck(run_on, form):
    run_on(checking, "aa", FORMS[form])


def compiling(me, options, backend):
    torch.compiler.reset()
    plain = partial(layer, crossdock.ExpertParallel(4, placement=[0, [0, 1], 1, 0]), options)
    compiled = torch.compile(plain, fullgraph=True, backend=backend)
    for step, tokens in enumerate([12, 12, 9, 7]):
        inputs = inputs_of(me, step, tokens)
        torch.testing.assert_close(with_gradients(compiled, *inputs), with_gradients(plain, *inputs))


@pytest.mark.parametrize("form", FORMS)
def test_a_whole_graph_compiles(run_on, device, form):
    # Inductor's C++ compiles take long, so on the CPU it gets one form.
    run_on(compiling, "aa", FORMS[form], "inductor" if device == "cuda" or form == "exact" else "aot_eager")


def checkpointing(me, options, how):
    plain = partial(layer, crossdock.ExpertParallel(4), options)
    saved = [torch.ops.crossdock.dispatch.default, torch.ops.crossdock.combine.default]
    keywords = {"use_reentrant": how == "reentrant"}
    if how == "selective":
        keywords["context_fn"] = partial(create_selective_checkpoint_contexts, saved)
    x, ids, weights = inputs_of(me)
    expected = with_gradients(plain, x, ids, weights)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = checkpoint(plain, x, ids, weights, **keywords)
        out.sum().backward()
    for actual, right in zip([out.detach(), x.grad, weights.grad], expected, strict=True):
        assert_equal(actual, right)
    return sum(event.name == "crossdock:dispatch" for event in profile.events())


@pytest.mark.parametrize(("how", "dispatches"), [("reentrant", 2), ("whole", 2), ("selective", 1)])
@pytest.mark.parametrize("form", ["exact", "per expert"])
def test_activation_checkpoints(run_on, form, how, dispatches):
    assert run_on(checkpointing, "aa", FORMS[form], how) == [dispatches] * 2


def in_modes(me):
    torch.use_deterministic_algorithms(True)
    try:
        check_layer(me, replace(BASE, capacity="ample", align=8, async_op=True))
    finally:
        torch.use_deterministic_algorithms(False)
    ep = crossdock.ExpertParallel(4)
    x, ids, weights = inputs_of(me)
    with torch.autocast(me.device.type, torch.bfloat16):
        routed = ep.dispatch(x, ids, weights)
        out = ep.combine(routed.x @ torch.eye(200, device=me.device), routed, weights=routed.weights)
    out.sum().backward()
    assert_equal(out.detach(), (x * weights.sum(1, keepdim=True)).detach().bfloat16())
    assert_equal(x.grad, weights.detach().sum(1, keepdim=True).expand_as(x))
    with torch.inference_mode():
        routed = ep.dispatch(x, ids, capacity=60, quantize="fp8", scale_format="ue8m0", async_op=True).wait()
        assert_equal(ep.combine(routed.x, routed, weights=None, async_op=True).wait(), 2 * x)


def test_deterministic_mode_autocast_and_inference_mode(run):
    run(in_modes, 2)


def with_wrappers(me, async_op):
    """Functional collectives give tensors that have no memory of their own."""
    wrapped = AsyncCollectiveTensor
    ep = crossdock.ExpertParallel(4)
    x, ids, weights = inputs_of(me)
    expected = x.detach() * weights.detach().sum(1, keepdim=True)
    for given in [(wrapped(ids), weights.detach()), (ids, wrapped(weights.detach()))]:
        routed = ep.dispatch(x.detach(), *given)
        assert_equal(ep.combine(routed.x, routed, weights=wrapped(routed.weights + 0)) + 0, expected)
    routed = ep.dispatch(x, ids, weights, async_op=async_op)
    routed = routed.wait() if async_op else routed
    (gradient,) = torch.autograd.grad(routed.weights, weights, wrapped(torch.ones_like(routed.weights)))
    assert_equal(gradient + 0, torch.ones_like(weights))
    with pytest.raises(TypeError, match="only wraps another"):
        deep_ep.Buffer(dist.group.WORLD).get_dispatch_layout(wrapped(ids), 4)


@pytest.mark.parametrize("async_op", [False, True])
def test_any_argument_may_be_a_wrapper(run_on, async_op):
    run_on(with_wrappers, "aa", async_op)


def ignoring_its_rows(me, options):
    x = values(me, me.rank, (5, 8)).requires_grad_()
    ep = crossdock.ExpertParallel(me.size)
    routed = ep.dispatch(x, torch.arange(me.size, device=me.device).expand(5, -1), **options)
    routed = routed.wait() if options.get("async_op") else routed
    y = routed.x * 3 if me.rank == 0 else torch.ones_like(routed.x)
    out = ep.combine(y, routed, weights=None, async_op=options.get("async_op", False))
    (out.wait() if options.get("async_op") else out).sum().backward()
    assert_equal(x.grad, torch.full_like(x, 3))


@pytest.mark.parametrize("options", [{}, {"capacity": 20, "async_op": True}])
def test_backward_runs_where_the_experts_ignore_their_rows(run, options):
    run(ignoring_its_rows, 3, options)


class Meeting(torch.autograd.Function):
    """Work between a call and its wait, whose backward pass lets rank 1 go on."""

    @staticmethod
    def forward(ctx, x, me):
        ctx.me = me
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.me.store().set("backward", "+")
        return gradient, None


def overlapping(me):
    """It ends only if rank 0 gets past its calls before rank 1 has made them, in both directions."""
    ep = crossdock.ExpertParallel(4)
    batches = [inputs_of(me, step) for step in range(2)]
    options = {"capacity": 60}
    expected = [with_gradients(partial(layer, ep, options), *batch) for batch in batches]
    beside = torch.ones(1, device=me.device, requires_grad=True)
    (beside.clone() * 2).sum().backward()
    if me.rank == 1:
        me.store().wait(["forward"])
    dispatching = [ep.dispatch(x * 2, ids, weights, async_op=True, **options) for x, ids, weights in batches]
    if me.rank == 0:
        me.store().set("forward", "+")
    combining = []
    for pending in dispatching:
        routed = pending.wait()
        assert pending.wait() is routed
        combining.append(ep.combine(routed.x.square(), routed, weights=routed.weights, async_op=True))
    beside = Meeting.apply(beside, me) if me.rank == 0 else beside
    outs = [pending.wait() + x for pending, (x, _, _) in zip(combining, batches, strict=True)]
    total = sum(out.sum() for out in outs) + beside.sum()
    if me.rank == 1:
        me.store().wait(["backward"])
    total.backward()
    for out, (x, _, weights), right in zip(outs, batches, expected, strict=True):
        torch.testing.assert_close([out.detach(), x.grad, weights.grad], right, rtol=0, atol=0)


def test_two_micro_batches_overlap_other_work_in_both_directions(run):
    run(overlapping, 2)
