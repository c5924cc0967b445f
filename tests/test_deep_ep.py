"""DeepEP's interface. The frameworks' tests are replays of their calls, not the frameworks themselves."""

import contextlib
import itertools
import threading

import crossdock
import pytest
import torch
import torch.distributed as dist
from crossdock.compat import deep_ep
from programs import output_of, python
from reference import Case, assert_equal
from test_low_precision import as_bytes, quantized

# DeepEP refuses all of this: the width, the ranks, and experts that they do not divide.
CASE = Case((40, 0, 17), 200, 8, 3, torch.bfloat16, routing="repeats and gaps")
DISTINCT = Case((40, 0, 17), 256, 8, 3, torch.bfloat16)
LIMIT = 40


class Job:
    """Every rank's inputs, and what this rank should get."""

    def __init__(self, me, case):
        self.me, self.case = me, case
        self.everyones = [
            (
                case.per_token(me, rank, case.hidden, 0),
                case.ids(me, rank),
                case.per_token(me, rank, case.top_k, 1, torch.float32),
            )
            for rank in range(me.size)
        ]
        self.x, self.ids, self.weights = self.everyones[me.rank]
        each, more = divmod(case.experts, me.size)
        sizes = torch.tensor([each + (rank < more) for rank in range(me.size)], device=me.device)
        self.first, self.held = int(sizes[: me.rank].sum()), int(sizes[me.rank])
        self.ranks = torch.bucketize(self.ids, sizes.cumsum(0), right=True).where(self.ids >= 0, -1)
        self.in_rank = (self.ranks[..., None] == torch.arange(me.size, device=me.device)).any(1)

        x, ids, weights = map(torch.cat, zip(*self.everyones, strict=True))
        sources = torch.cat(
            [rank * LIMIT + torch.arange(len(each[0])) for rank, each in enumerate(self.everyones)]
        )
        here = (ids >= self.first) & (ids < self.first + self.held)
        arrives = here.any(1)
        self.rows, self.sources = x[arrives], sources.to(me.device)[arrives]
        self.row_ids, self.row_weights = (
            (ids - self.first).where(here, -1)[arrives],
            weights.where(here, 0)[arrives],
        )
        self.counts = [int((self.row_ids == expert).sum()) for expert in range(self.held)]
        self.from_rank = torch.bincount(self.sources // LIMIT, minlength=me.size).int()

    def of_expert(self, expert):
        """Its rows among the tokens that arrive, and their top-k slots."""
        return (self.row_ids == expert).nonzero(as_tuple=True)


def scales_of(x):
    return x[:, :3].float().t().contiguous().t()


def normal_mode(me, backend):
    """As Megatron's flex dispatcher and SGLang call it, forward and backward."""
    me.join(backend)
    job = Job(me, CASE)
    config = deep_ep.Buffer.get_dispatch_config(me.size)
    buffer = deep_ep.Buffer(
        dist.group.WORLD, 2**31, config.get_rdma_buffer_size_hint(400, me.size), allow_mnnvl=True
    )
    assert (
        buffer.num_nvl_bytes >= config.get_nvl_buffer_size_hint(400, me.size) and buffer.group_size == me.size
    )
    for detached, worst, with_scales in itertools.product((False, True), (0, 3 * LIMIT), (False, True)):
        how = {"async_finish": detached, "allocate_on_comm_stream": detached}
        event = deep_ep.utils.EventOverlap(deep_ep.utils.EventHandle()) if detached else None
        per_rank, _, per_expert, in_rank, event = buffer.get_dispatch_layout(
            job.ids, 8, previous_event=event, **how
        )
        layout = {
            "num_tokens_per_rank": per_rank,
            "is_token_in_rank": in_rank,
            "num_tokens_per_expert": per_expert,
        }
        rows, ids, weights, counts, handle, event = buffer.dispatch(
            (job.x, scales_of(job.x)) if with_scales else job.x,
            topk_idx=job.ids,
            topk_weights=job.weights,
            expert_alignment=4,
            num_worst_tokens=worst,
            previous_event=None if with_scales else event,
            config=config,
            **layout,
            **how,
        )
        event.current_stream_wait()
        assert_equal(in_rank, job.in_rank)
        used = len(job.rows)
        if with_scales:
            rows, scales = rows
            assert scales.is_contiguous()
            assert_equal(scales[:used], scales_of(job.rows))
        assert len(rows) == (worst or used) and (ids[used:] == -1).all()
        for actual, expected in [(rows, job.rows), (ids, job.row_ids), (weights, job.row_weights)]:
            assert_equal(actual[:used], expected)
        assert counts == ([] if worst else [count + -count % 4 for count in job.counts])
        assert not weights[used:].any()
        assert_equal(handle[0][:, me.rank], job.from_rank.cumsum(0).int())

        out, returned, event = buffer.combine(rows, handle, topk_weights=weights, **how)
        event.current_stream_wait()
        assert_equal(out, job.x * job.in_rank.sum(1, keepdim=True))
        assert_equal(returned, job.weights.where(job.ids >= 0, 0))
        rows, *nothing, event = buffer.dispatch(2 * job.x, handle=handle, **how)
        event.current_stream_wait()
        assert nothing == [None] * 4
        assert_equal(rows[:used], 2 * job.rows)
    rows, ids, _, counts, *_ = buffer.dispatch(job.x, **layout)
    assert (ids, counts) == (None, job.counts)
    assert_equal(rows, job.rows)
    assert crossdock.stats()["window_bytes"] <= 64 * 2**20


@pytest.mark.parametrize("backend", ["crossdock", "cpu:gloo,cuda:gloo"])
def test_v1_normal_mode(run, backend):
    run(normal_mode, 3, backend, join=None)


def by_rank(me, case, ids_dtype):
    job, buffer = Job(me, case), deep_ep.Buffer(dist.group.WORLD)
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(job.ids, case.experts)
    x, used = job.x.clone().requires_grad_(), len(job.rows)

    def dispatch(worst):
        arguments = per_rank, None, in_rank, per_expert, job.ids.to(ids_dtype), job.weights
        return buffer.dispatch(x, None, *arguments, num_worst_tokens=worst)

    for worst in (0, max(used, 1), 700):
        rows, ids, weights, counts, handle, _ = dispatch(worst)
        assert counts == ([] if worst else job.counts) and not rows.requires_grad
        assert_equal(rows[:used], job.rows)
        for actual, expected, spare in [(ids, job.row_ids.to(ids_dtype), -1), (weights, job.row_weights, 0)]:
            assert_equal(actual, torch.nn.functional.pad(expected, (0, 0, 0, len(rows) - used), value=spare))
        assert_equal(buffer.combine(rows, handle)[0], job.x * job.in_rank.sum(1, keepdim=True))
    with pytest.raises(crossdock.Error, match=r"needs a capacity of \d+ on .* but was given 2"):
        dispatch(2)
        crossdock.check()


@pytest.mark.parametrize(
    ("case", "ids_dtype"),
    [
        (Case((5, 9, 0), 40_000, 7, 3, torch.bfloat16), torch.int32),
        (Case((40, 33, 17), 3, 2, 2, torch.float32), torch.int64),
        (Case((40, 1, 17), 64, 100, 40, torch.bfloat16, routing="repeats and gaps"), torch.int64),
    ],
    ids=["rows in pieces", "a rank with no experts", "many slots"],
)
def test_rows_by_rank_have_their_ids_and_weights(run, case, ids_dtype):
    run(by_rank, 3, case, ids_dtype)


def low_latency_step(job, buffer, zero_copy=False, **options):
    me, hook = job.me, options.get("return_recv_hook", False)
    totals = torch.ones(job.held, dtype=torch.int32, device=me.device)
    rows, counts, handle, event, receive = buffer.low_latency_dispatch(
        job.x, job.ids, LIMIT, 8, totals, **options
    )
    yield
    receive() if hook else event.current_stream_wait()
    assert counts.tolist() == job.counts == (totals - 1).tolist()
    y = torch.full(
        (job.held, me.size * LIMIT, job.case.hidden), torch.nan, device=me.device, dtype=torch.bfloat16
    )
    tokens, ranges, *sizes = handle
    assert sizes == [LIMIT, job.case.hidden, 8]
    for expert, count in enumerate(job.counts):
        which = job.of_expert(expert)[0]
        if options["use_fp8"]:
            data, scales = quantized(
                job.rows[which], "power_of_two" if options.get("round_scale") else "float32"
            )
            assert rows[1].stride(1) == 1
            assert_equal(as_bytes(rows[0][expert, :count]), as_bytes(data))
            if options.get("use_ue8m0"):
                assert_equal(
                    as_bytes(rows[1][expert, :count])[:, :2], (scales.log2() + 127).round().to(torch.uint8)
                )
            else:
                assert_equal(rows[1][expert, :count], scales)
        else:
            assert_equal(rows[expert, :count], job.rows[which])
        assert_equal(tokens[expert, :count], (job.sources[which] % LIMIT).int())
        each = torch.bincount(job.sources[which] // LIMIT, minlength=me.size)
        assert_equal(ranges[expert], (each.cumsum(0) - each) << 32 | each)
        y[expert, :count] = job.rows[which] * (job.first + expert)
    if zero_copy:
        buffer.get_next_low_latency_combine_buffer(handle).copy_(y)
    out = torch.empty_like(job.x)
    result, event, receive = buffer.low_latency_combine(
        y * (not zero_copy),
        job.ids,
        job.weights,
        handle,
        zero_copy=zero_copy,
        return_recv_hook=hook,
        async_finish=not hook,
        out=out,
    )
    yield
    receive() if hook else event.current_stream_wait()
    assert result is out
    assert_equal(out, job.x * (job.ids * job.weights).sum(1, keepdim=True).to(out))


def low_latency_mode(me):
    """As SGLang calls it."""
    job = Job(me, DISTINCT)
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(LIMIT, 256, me.size, 8)
    buffer = deep_ep.Buffer(dist.group.WORLD, 0, hint, low_latency_mode=True, num_qps_per_rank=3)
    buffer.clean_low_latency_buffer(LIMIT, 256, 8)
    for options in [
        {"use_fp8": False, "async_finish": True},
        {"use_fp8": True, "return_recv_hook": True, "zero_copy": True},
        {"use_fp8": True, "round_scale": True},
        {"use_fp8": True, "round_scale": True, "use_ue8m0": True, "return_recv_hook": True},
    ]:
        list(low_latency_step(job, buffer, **options))


def test_v1_low_latency_mode(run):
    run(low_latency_mode, 3)


def two_micro_batches(me):
    """As vLLM calls it: over Gloo, from two threads that take turns, with a call of each in flight."""
    me.join("cpu:gloo,cuda:gloo")
    buffer = deep_ep.Buffer(dist.group.WORLD, low_latency_mode=True, explicitly_destroy=True)
    turns, done = [threading.Semaphore(1), threading.Semaphore(0)], []

    def micro_batch(number):
        job = Job(me, Case((9, 3), 256, 8, 2, torch.bfloat16, step=number))
        with torch.cuda.device(me.device) if me.device.type == "cuda" else contextlib.nullcontext():
            assert turns[number].acquire(timeout=60)
            for _ in low_latency_step(job, buffer, use_fp8=True, return_recv_hook=True):
                turns[1 - number].release()
                assert turns[number].acquire(timeout=60)
            turns[1 - number].release()
        done.append(number)

    threads = [threading.Thread(target=micro_batch, args=(number,)) for number in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    buffer.destroy()
    return sorted(done)


def test_two_threads_keep_two_low_latency_calls_in_flight(run):
    assert run(two_micro_batches, 2, join=None) == [[0, 1]] * 2


def elastic(me, expand, sync):
    """As torchtitan calls it, and with every option besides."""
    job = Job(me, CASE if sync else DISTINCT)
    hint = deep_ep.ElasticBuffer.get_buffer_size_hint(dist.group.WORLD, LIMIT, 200, num_topk=3)
    buffer = deep_ep.ElasticBuffer(
        dist.group.WORLD, num_bytes=hint, num_max_tokens_per_rank=LIMIT, deterministic=True
    )
    buffer.barrier(with_cpu_sync=True)
    used = len(job.rows)
    for align, biases in [(1, 0), (8, 1), (4, 2)]:
        how = {
            "async_with_compute_stream": align == 8,
            "previous_event": buffer.capture() if align == 4 else None,
        }
        totals = torch.zeros(job.held, dtype=torch.int32, device=me.device)
        (rows, scales), ids, weights, handle, event = buffer.dispatch(
            (job.x, scales_of(job.x)),
            job.ids,
            job.weights,
            totals,
            8,
            expert_alignment=align,
            do_expand=expand,
            do_cpu_sync=sync,
            use_tma_aligned_col_major_sf=True,
            num_sms=buffer.get_theoretical_num_sms(8, 3),
            **how,
        )
        with event:
            padded = [count + -count % align for count in job.counts]
            assert handle.num_recv_tokens_per_expert_list == (padded if sync else [])
        assert totals.tolist() == job.counts
        assert scales.stride() == (1, len(rows) + -len(rows) % 4)
        assert_equal(handle.psum_num_recv_tokens_per_scaleup_rank, job.from_rank.cumsum(0).int())
        assert_equal(handle.recv_src_metadata[:used, 0], job.sources.int())
        ends = list(itertools.accumulate(padded))
        again, _, weights_again, same, event = buffer.dispatch(
            2 * job.x, topk_weights=job.weights, handle=handle, **{**how, "previous_event": None}
        )
        event.current_stream_wait()
        assert same is handle
        if expand:
            assert ids is None
            starts = [end - count for end, count in zip(ends, padded, strict=True)]
            assert handle.psum_num_recv_tokens_per_expert.tolist() == list(
                map(sum, zip(starts, job.counts, strict=True))
            )
            for expert, (start, count, end) in enumerate(zip(starts, job.counts, ends, strict=True)):
                which, slots = job.of_expert(expert)
                assert handle.recv_src_metadata[which, 2 + slots].tolist() == list(
                    range(start, start + count)
                )
                own = job.rows[which], scales_of(job.rows)[which], job.row_weights[which, slots]
                for actual, expected in zip(
                    [rows, scales, weights, again / 2, weights_again], [*own, own[0], own[2]], strict=True
                ):
                    assert_equal(actual[start : start + count], expected)
                    assert not actual[start + count : end].any()
        else:
            assert handle.psum_num_recv_tokens_per_expert.tolist() == ends
            for actual, expected in zip(
                [rows, scales, ids, weights, again / 2, weights_again],
                [job.rows, scales_of(job.rows), job.row_ids, job.row_weights, job.rows, job.row_weights],
                strict=True,
            ):
                assert_equal(actual[:used], expected)

        # Only a sum in float32 that starts from both leaves the rows whole.
        bias = [None, job.x, (torch.full_like(job.x, 4096), torch.full_like(job.x, -4096))][biases]
        out, returned, event = buffer.combine(
            rows, handle, topk_weights=weights, bias=bias, **{**how, "previous_event": None}
        )
        event.current_stream_wait()
        copies = ((job.ids >= 0) if expand else job.in_rank).sum(1, keepdim=True)
        assert_equal(out, job.x * (copies + (biases == 1)))
        assert_equal(returned, job.weights.where(job.ids >= 0, 0))


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("expand", [True, False])
def test_v2(run, expand, sync):
    run(elastic, 3, expand, sync)


def captured(me):
    buffer = deep_ep.ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=4)
    x, ids = torch.ones(4, 8, device=me.device), torch.zeros(4, 1, device=me.device).long()

    def dispatch():
        *_, handle, event = buffer.dispatch(
            x, ids, num_experts=2, do_expand=True, do_cpu_sync=False, async_with_compute_stream=True
        )
        event.current_stream_wait()
        return handle

    dispatch()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        handle = dispatch()
    for expert in (0, 1, 2):
        ids.fill_(expert)
        graph.replay()
        arrivals = [4, 8] if expert == me.rank else [0, 0]
        assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == arrivals
    with pytest.raises(crossdock.Error, match=r"topk_ids\[\d, 0\] is 2"):
        crossdock.check()


def test_a_captured_handle_follows_each_replay_and_is_empty_after_a_refusal(run_cuda):
    run_cuda(captured, 2)


def refusals(me):
    group, job = dist.group.WORLD, Job(me, DISTINCT)
    buffer = deep_ep.Buffer(group)
    for name, call in {
        "enable_shrink": lambda: deep_ep.Buffer(group, enable_shrink=True),
        "allow_multiple_reduction=False": lambda: deep_ep.ElasticBuffer(
            group, allow_multiple_reduction=False
        ),
        "use_nvfp4": lambda: buffer.low_latency_dispatch(job.x, job.ids, LIMIT, 8, use_nvfp4=True),
        "overlap": lambda: buffer.low_latency_combine(job.x, job.ids, job.weights, None, overlap=True),
    }.items():
        with pytest.raises(NotImplementedError, match=f"does not support {name}"):
            call()
    with pytest.raises(ValueError, match="x has 40 tokens, but num_max_dispatch_tokens_per_rank is 4"):
        buffer.low_latency_dispatch(job.x, job.ids, 4, 8)
    with pytest.raises(crossdock.Error, match=r"topk_ids\[0, 0\] is 8"):
        deep_ep.ElasticBuffer(group).dispatch(job.x, torch.full_like(job.ids, 8), num_experts=8)
        crossdock.check()
    assert buffer.low_latency_dispatch(job.x, job.ids, LIMIT, 8, use_nvfp4=False)[1].tolist() == job.counts
    assert not hasattr(deep_ep, "HybridEPBuffer")


def test_what_would_change_results_is_refused(run_on):
    run_on(refusals, "a")


@pytest.mark.parametrize(("variable", "found"), [(" Deep_EP", "crossdock.compat.deep_ep"), ("", "theirs")])
def test_the_name_is_crossdocks_only_when_asked_for(tmp_path, variable, found):
    (tmp_path / "deep_ep").mkdir()
    (tmp_path / "deep_ep/__init__.py").write_text("__name__ = 'theirs'")
    source = (
        "import torch, deep_ep; print(deep_ep.__name__)"
        + "; from deep_ep.utils import EventHandle" * bool(variable)
    )
    assert output_of(python("-c", source, cwd=tmp_path, CROSSDOCK_REPLACE=variable)).strip() == found
