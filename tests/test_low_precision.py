"""FP8 made on the way, and rows that come with scales."""

from dataclasses import replace

import crossdock
import pytest
import torch
import torch.nn.functional as F
from reference import Case, Layer, assert_equal, values
from test_expert_parallel import BASE, MODELS


def tokens_of(me, case, rank):
    """Of very different sizes, with some blocks of zeros."""
    generator = torch.Generator().manual_seed(rank)
    x = torch.randn(case.tokens[rank % len(case.tokens)], case.hidden, generator=generator)
    x *= 10.0 ** torch.randint(-6, 4, (len(x), 1), generator=generator)
    x[::5, :128] = 0
    return x.to(me.device, case.dtype)


def quantized(x, scale_format):
    hidden = x.shape[1]
    blocks = F.pad(x.float().cpu(), (0, -hidden % 128)).unflatten(1, (-(-hidden // 128), 128))
    largest = blocks.abs().amax(2).clamp(min=2.0**-100)
    scales, inverses = largest / torch.full_like(largest, 448), torch.full_like(largest, 448) / largest
    if scale_format != "float32":
        scales = scales.double().log2().ceil().exp2().float()
        inverses = 1 / scales
    data = (blocks * inverses[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(1)[:, :hidden]
    return data.to(x.device), scales.to(x.device)


def as_bytes(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def check_columns(scales):
    rows = scales.shape[-2]
    assert scales.numel() == 0 or scales.stride()[-2:] == (1, rows + -rows % 4)


def quantizing(me, cases):
    for step, case in enumerate(cases):
        scale_format, column_major = ["float32", "power_of_two", "ue8m0"][step % 3], step % 2 == 1
        layer = Layer(me, case)
        x = tokens_of(me, case, me.rank)
        layer.send(x, quantize=" FP8", scale_format=scale_format, column_major_scales=column_major)
        routed = layer.routed
        everyone = [quantized(tokens_of(me, case, rank), scale_format) for rank in range(me.size)]
        data = layer.expected([as_bytes(data) for data, _ in everyone].__getitem__)[1]
        scales = layer.expected([scales for _, scales in everyone].__getitem__)[1]
        assert routed.data.dtype == torch.float8_e4m3fn
        layer.check_rows(routed.data.view(torch.uint8), data)
        if column_major:
            check_columns(routed.scales)
        if scale_format == "ue8m0":
            assert routed.scales.dtype == (torch.int32 if column_major else torch.float8_e8m0fnu)
            exponents = (scales.log2() + 127).round().to(torch.uint8)
            layer.check_rows(
                as_bytes(routed.scales), F.pad(exponents, (0, -scales.shape[1] % 4 * column_major))
            )
        else:
            layer.check_rows(routed.scales, scales)
        rows = data.view(torch.float8_e4m3fn).float() * scales.repeat_interleave(128, 1)[:, : case.hidden]
        layer.check_rows(routed.x, rows.to(case.dtype))


def each_format(*cases):
    return [case for case in cases for _ in range(6)]


@pytest.mark.parametrize(
    "case",
    [
        replace(BASE, dtype=torch.bfloat16),
        replace(BASE, hidden=1, dtype=torch.float16, capacity="tight"),
        replace(BASE, hidden=1025, align=8, async_op=True),
        replace(BASE, hidden=2880, dtype=torch.bfloat16, capacity="ample", per_expert=True, align=4),
        replace(BASE, tokens=(3, 5), hidden=150_001, capacity="tight"),
    ],
    ids=lambda case: str(case.hidden),
)
def test_quantizing_matches_pytorch_bit_for_bit(run, case):
    run(quantizing, 3, each_format(case))


def test_models(run, device):
    tokens = (256, 127) if device == "cuda" else (9, 4)
    run(quantizing, 2, [Case(tokens, *shape, torch.bfloat16, capacity="ample") for shape in MODELS.values()])


def test_settings(run, options):
    run(
        quantizing,
        3,
        each_format(replace(BASE, tokens=(300, 7), hidden=7000, dtype=torch.bfloat16))[2:5],
        **options,
    )


def passing_through(me, case):
    forms = {
        "FP8": (torch.float8_e4m3fn, case.hidden, torch.float32, -(-case.hidden // 128)),
        "MXFP8": (torch.float8_e4m3fn, case.hidden, torch.float8_e8m0fnu, -(-case.hidden // 32)),
        "NVFP4": (torch.float4_e2m1fn_x2, case.hidden // 2, torch.float8_e4m3fn, -(-case.hidden // 16)),
        "more scales than data": (torch.bfloat16, 3, torch.int32, 200),
    }
    for dtype, width, scale_dtype, blocks in forms.values():

        def of(rank, dtype, width):
            return case.per_token(me, rank, width * dtype.itemsize, 3, torch.uint8, bound=100)

        layer = Layer(me, case)
        column_major = scale_dtype.itemsize == 4
        data, scales = (
            of(me.rank, dtype, width).view(dtype),
            of(me.rank, scale_dtype, blocks).view(scale_dtype),
        )
        layer.send(
            (data, scales.t().contiguous().t() if column_major else scales), column_major_scales=column_major
        )
        routed = layer.routed
        assert (routed.data.dtype, routed.scales.dtype) == (dtype, scale_dtype)
        for actual, form in [
            (routed.data.view(torch.uint8), (dtype, width)),
            (as_bytes(routed.scales), (scale_dtype, blocks)),
        ]:
            layer.check_rows(actual, layer.expected(lambda rank, form=form: of(rank, *form))[1])
        if column_major:
            check_columns(routed.scales)


@pytest.mark.parametrize(
    "case",
    [
        replace(BASE, tokens=(37, 2), hidden=2880),
        replace(BASE, tokens=(37, 2), hidden=1010, capacity="ample", per_expert=True, align=2),
        replace(BASE, tokens=(3, 5), hidden=150_002, align=2),
    ],
    ids=lambda case: str(case.hidden),
)
def test_quantized_pairs_pass_through_as_bytes(run, case):
    run(passing_through, 3, case)


def tiny_gradients(me, through):
    x = values(me, me.rank, (20, 300), torch.bfloat16).requires_grad_()
    ep = crossdock.ExpertParallel(4)
    routed = ep.dispatch(x, Case((20,), 300, 4, 2).ids(me, me.rank), quantize="fp8")
    assert (
        routed.x.dtype == torch.bfloat16 and not routed.data.requires_grad and not routed.scales.requires_grad
    )
    gradient = torch.full_like(x, 1e-6)
    ep.combine(getattr(routed, through) * 1, routed, weights=None).backward(gradient)
    assert_equal(x.grad, 2 * gradient)


@pytest.mark.parametrize("through", ["x", "stand_in"])
def test_small_gradients_survive(run, through):
    run(tiny_gradients, 2, through)


def not_finite(me):
    x = torch.ones(3, 256, device=me.device)
    x[0, 5], x[1, 200] = torch.nan, torch.inf
    ids = torch.zeros(3, 1, device=me.device).long()
    for scale_format in ("float32", "ue8m0"):
        rows = crossdock.ExpertParallel(1).dispatch(x, ids, quantize="fp8", scale_format=scale_format).x
        assert rows[0, 5].isnan() and not rows[1, 200].isfinite()
        torch.testing.assert_close([rows[0, 128:], rows[1, :128], rows[2]], [x[0, 128:], x[1, :128], x[2]])


def test_nan_and_infinity_stay_so_and_spare_other_blocks(run_on):
    run_on(not_finite, "a")
