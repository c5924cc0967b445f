"""Time operations beside the peers that are installed, and check every result."""

import argparse
import dataclasses
import itertools
import os
import re
import statistics
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import crossdock
from crossdock import _native
from crossdock.bench import collectives, experts, layers, peers
from crossdock.bench.report import OURS, Report
from crossdock.bench.timing import RUNS

EXPERT_OPERATIONS = ("dispatch", "combine", "layer", "overlap")
OPERATIONS = (
    *EXPERT_OPERATIONS,
    *collectives.TENSOR_OPERATIONS,
    *collectives.OTHER_OPERATIONS,
    "checks",
    "proxy",
)
DEFAULT_SIZES = {"cuda": "1KiB 64KiB 1MiB 16MiB 256MiB", "cpu": "1KiB 1MiB 64MiB"}
DEFAULT_TOKENS = {"cuda": [128, 4096], "cpu": [128]}
# Narrow, so that eight ranks' experts and their gradients fit one GPU.
DEFAULT_EXPERT_HIDDEN = {"cuda": 512, "cpu": 16}


def size(text: str) -> int:
    match = re.fullmatch(r"\s*([1-9]\d*)\s*([kmg]?)(?:i?b)?\s*", text.lower())
    if not match:
        raise ValueError(text)
    return int(match[1]) << {"": 0, "k": 10, "m": 20, "g": 30}[match[2]]


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--ranks",
        type=count,
        help="processes to start; default: one per GPU, at least 2; torchrun overrides it",
    )
    add("--hosts", type=count, help="spread the ranks over this many emulated hosts")
    add("--device", type=str.lower, choices=["cpu", "cuda"], help="default: cuda where there is a GPU")
    add(
        "--ops",
        type=str.lower,
        nargs="+",
        choices=OPERATIONS,
        default=OPERATIONS,
        metavar="OP",
        help=", ".join(OPERATIONS),
    )
    add("--peers", type=str.lower, nargs="*", choices=peers.NAMES, default=peers.NAMES)
    add("--sizes", type=size, nargs="+", help="of a collective's full buffer, such as 64KiB")
    add("--tokens", type=count, nargs="+", help="per rank")
    add("--hidden", type=count, default=7168)
    add("--experts", type=count, default=256)
    add("--top-k", type=count, default=8)
    add("--expert-hidden", type=count, help="of the experts in layer and overlap")
    add("--json", type=Path, help="also write the results to this file")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if arguments.top_k > arguments.experts:
        sys.exit(f"--top-k is {arguments.top_k}, but there are only {arguments.experts} experts")
    if arguments.json and not arguments.json.parent.is_dir():
        sys.exit(f"--json names a file in {arguments.json.parent}, which is not a folder")
    if "RANK" not in os.environ:
        ranks = arguments.ranks or max(2, torch.cuda.device_count())
        launcher = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
        ]
        env = {"OMP_NUM_THREADS": "1", **os.environ}
        os.execve(sys.executable, [sys.executable, *launcher, "-m", "--", "crossdock", *sys.argv[1:]], env)

    if arguments.hosts:
        host = int(os.environ["RANK"]) * arguments.hosts // int(os.environ["WORLD_SIZE"])
        os.environ["CROSSDOCK_HOST_ID"] = f"emulated {host}"
    report = measure(arguments, crossdock.init(arguments.device))
    if arguments.json:
        report.save(arguments.json)
    dist.destroy_process_group()
    if any(OURS in row.wrong for row in report.rows):
        sys.exit("Crossdock gave a wrong result")


def measure_experts(
    report: Report,
    groups: collectives.Groups,
    device: torch.device,
    arguments: argparse.Namespace,
    tokens: int,
) -> None:
    def contenders(shape: experts.Shape, wanted: list[str]) -> dict[str, experts.Contender]:
        return {OURS: experts.Ours(shape), **peers.expert_contenders(report, groups, shape, wanted)}

    shape = experts.Shape(tokens, arguments.hidden, arguments.experts, arguments.top_k)
    if passes := [operation for operation in ("dispatch", "combine") if operation in arguments.ops]:
        for exact, fp8 in itertools.product((True, False), (False, True)):
            form = dataclasses.replace(shape, exact=exact, fp8=fp8)
            experts.time_experts(report, contenders(form, arguments.peers), device, form, passes)
    expert_hidden = arguments.expert_hidden or DEFAULT_EXPERT_HIDDEN[device.type]
    if "layer" in arguments.ops:
        with_autograd = [peer for peer in arguments.peers if peer != "deepep"]
        layers.time_layer(report, contenders(shape, with_autograd), device, shape, expert_hidden)
    if "overlap" in arguments.ops and device.type == "cuda":
        layers.time_overlap(report, device, shape, expert_hidden)


def measure(arguments: argparse.Namespace, device: torch.device) -> Report:
    report = Report()
    ranks = dist.get_world_size()
    where = f"{os.cpu_count()} cores"
    if device.type == "cuda":
        where = f"{min(ranks, torch.cuda.device_count())} x {torch.cuda.get_device_name(device)}"
    report.note(f"{ranks} ranks on {where}, PyTorch {torch.__version__}")
    if device.type == "cuda" and ranks > torch.cuda.device_count():
        report.note(
            "Ranks share a GPU: this measures memory passes and synchronisation, not links, and needs MPS."
        )
    dist.barrier()
    if network := crossdock.stats()["network"]:
        hosts = f"{min(arguments.hosts, ranks)} emulated hosts" if arguments.hosts else "The hosts"
        report.note(f"{hosts} meet over {network}.")
    report.note("Microseconds per call on the slowest rank; in brackets, a peer's time over Crossdock's.")
    assert dist.group.WORLD is not None
    groups = {OURS: dist.group.WORLD, **peers.backend_groups(report, device, arguments.peers)}

    if set(EXPERT_OPERATIONS) & set(arguments.ops):
        report.note(
            f"Hidden {arguments.hidden}, top-{arguments.top_k} of {arguments.experts} experts, bfloat16."
        )
        for tokens in arguments.tokens or DEFAULT_TOKENS[device.type]:
            measure_experts(report, groups, device, arguments, tokens)
    for operation in arguments.ops:
        if operation in collectives.OTHER_OPERATIONS:
            collectives.time_other(report, groups, device, operation)
        elif operation in collectives.TENSOR_OPERATIONS:
            for buffer in arguments.sizes or map(size, DEFAULT_SIZES[device.type].split()):
                collectives.time_tensors(report, groups, device, operation, buffer)
    if "checks" in arguments.ops:
        collectives.time_checks(report, device)
    if "proxy" in arguments.ops and device.type == "cuda":
        if dist.get_rank() == 0:
            rate = statistics.median(_native.commands_per_second() for _ in range(RUNS))
            report.note(f"The proxy takes {rate / 1e6:.1f} million commands per second from a kernel.")
        dist.barrier()
    return report
