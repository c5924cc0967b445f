"""Which cases are measured, and in what order."""

import argparse
import dataclasses
import itertools
import os
import statistics

import torch
import torch.distributed as dist

import crossdock
from crossdock import _native
from crossdock.bench import by_rank, collectives, experts, layers, peers, steps
from crossdock.bench.report import OURS, Report
from crossdock.bench.timing import RUNS, ranks_here, ranks_per_gpu

PASSES = ("dispatch", "combine")
PASSES_BY_RANK = ("dispatch_by_rank", "combine_by_rank")
EXPERT_OPERATIONS = (*PASSES, *PASSES_BY_RANK, "layer", "overlap")
OPERATIONS = (
    *EXPERT_OPERATIONS,
    *collectives.TENSOR_OPERATIONS,
    *collectives.OTHER_OPERATIONS,
    *steps.WRAPPERS,
    "start_up",
    "checks",
    "proxy",
)
DEFAULT_SIZES = {
    "cuda": [1 << 10, 64 << 10, 1 << 20, 16 << 20, 256 << 20],
    "cpu": [1 << 10, 1 << 20, 64 << 20],
}
DEFAULT_DTYPE = {"cuda": "bfloat16", "cpu": "float32"}
DEFAULT_TOKENS = {"cuda": [128, 4096], "cpu": [128]}
# Narrow, so that eight ranks' experts and their gradients fit one GPU.
DEFAULT_EXPERT_HIDDEN = {"cuda": 512, "cpu": 16}


def _describe_rig(report: Report, device: torch.device, emulated_hosts: int | None) -> None:
    ranks, here = dist.get_world_size(), ranks_here()
    where = f"{os.cpu_count()} cores"
    if device.type == "cuda":
        where = f"{min(here, torch.cuda.device_count())} x {torch.cuda.get_device_name(device)}"
    report.note(f"{ranks} ranks, {here} of them on this machine's {where}; PyTorch {torch.__version__}")
    if device.type == "cuda" and ranks_per_gpu() > 1:
        report.note(
            "Ranks share a GPU: this measures memory passes and synchronisation, not links, and needs MPS."
        )
    dist.barrier()
    if network := crossdock.stats()["network"]:
        hosts = f"{min(emulated_hosts, ranks)} emulated hosts" if emulated_hosts else "The hosts"
        report.note(f"{hosts} meet over {network}.")
    report.note("Microseconds per call on the slowest rank; in brackets, a peer's time over Crossdock's.")
    report.note(
        "The floor is a local copy of the bytes that a rank must read and write, on all ranks at once."
    )


def _measure_experts(
    report: Report,
    groups: collectives.Groups,
    device: torch.device,
    arguments: argparse.Namespace,
    shape: experts.Shape,
) -> None:
    def contenders(shape: experts.Shape, wanted: list[str]) -> dict[str, experts.Contender]:
        return {OURS: experts.Ours(shape), **peers.expert_contenders(report, groups, shape, wanted)}

    for exact, fp8 in itertools.product((True, False), (False, True)):
        form = dataclasses.replace(shape, exact=exact, fp8=fp8)
        if passes := [operation for operation in PASSES if operation in arguments.ops]:
            experts.time_passes(report, contenders(form, arguments.peers), device, form, passes)
        if passes := [operation for operation in PASSES_BY_RANK if operation in arguments.ops]:
            by_rank.time_passes(
                report, peers.by_rank_contenders(report, groups, form, arguments.peers), device, form, passes
            )
    expert_hidden = arguments.expert_hidden or DEFAULT_EXPERT_HIDDEN[device.type]
    if "layer" in arguments.ops:
        with_autograd = [peer for peer in arguments.peers if peer != "deepep"]
        layers.time_layer(report, contenders(shape, with_autograd), device, shape, expert_hidden)
    if "overlap" in arguments.ops and device.type == "cuda":
        layers.time_overlap(report, device, shape, expert_hidden)


def _measure_proxy(report: Report) -> None:
    if dist.get_rank() == 0:
        rate = statistics.median(_native.commands_per_second() for _ in range(RUNS))
        report.note(f"The proxy takes {rate / 1e6:.1f} million commands per second from a kernel.")
    dist.barrier()


def measure(report: Report, arguments: argparse.Namespace, device: torch.device) -> None:
    _describe_rig(report, device, arguments.hosts)
    assert dist.group.WORLD is not None
    groups = {OURS: dist.group.WORLD, **peers.backend_groups(report, device, arguments.peers)}
    calls = collectives.Collectives(report, groups, peers.has_mpi(report, device, arguments.peers), device)

    if set(EXPERT_OPERATIONS) & set(arguments.ops):
        report.note(
            f"Hidden {arguments.hidden}, top-{arguments.top_k} of {arguments.experts} experts, bfloat16."
        )
        for routing, tokens in itertools.product(
            arguments.routing, arguments.tokens or DEFAULT_TOKENS[device.type]
        ):
            shape = experts.Shape(
                tokens, arguments.hidden, arguments.experts, arguments.top_k, routing=routing
            )
            _measure_experts(report, groups, device, arguments, shape)
    dtype = arguments.dtype or DEFAULT_DTYPE[device.type]
    if set(collectives.TENSOR_OPERATIONS) & set(arguments.ops):
        report.note(f"Collectives take {dtype}{', one element off alignment' * arguments.misaligned}.")
    for operation in arguments.ops:
        if operation in collectives.TENSOR_OPERATIONS:
            for size in arguments.sizes or DEFAULT_SIZES[device.type]:
                calls.time_tensors(operation, size, getattr(torch, dtype), arguments.misaligned)
        elif operation in collectives.OTHER_OPERATIONS:
            calls.time_other(operation)
        elif operation in steps.WRAPPERS:
            steps.time_step(report, groups, device, operation)
        elif operation == "start_up":
            steps.time_start_up(report, groups, device)
        elif operation == "checks":
            calls.time_checks()
        elif operation == "proxy" and device.type == "cuda":
            _measure_proxy(report)
    report.conclude()
