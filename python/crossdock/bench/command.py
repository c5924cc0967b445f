"""Time operations beside the peers that are installed, and check every result."""

import argparse
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import crossdock
from crossdock.bench import mpi, peers
from crossdock.bench.experts import ROUTINGS
from crossdock.bench.report import OURS, Report
from crossdock.bench.suite import OPERATIONS, measure

DTYPES = ("bfloat16", "float16", "float32", "float64", "int8", "int32", "int64")


def size(text: str) -> int:
    match = re.fullmatch(r"\s*([1-9]\d*)\s*([kmg]?)(?:i?b)?\s*", text.lower())
    if not match:
        raise ValueError(text)
    return int(match[1]) << {"": 0, "k": 10, "m": 20, "g": 30}[match[2]]


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _doubling(text: str, parse: Callable[[str], int]) -> list[int]:
    low, high = map(parse, text.split("..") if ".." in text else [text, text])
    if low > high:
        raise ValueError(text)
    return [low << step for step in range(((high - 1) // low).bit_length())] + [high]


def sizes(text: str) -> list[int]:
    return _doubling(text, size)


def counts(text: str) -> list[int]:
    return _doubling(text, count)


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
    add(
        "--sizes", type=sizes, nargs="+", help="of a collective's full buffer, such as 64KiB; 4..1GiB doubles"
    )
    add(
        "--dtype",
        type=str.lower,
        choices=DTYPES,
        help="of collectives; default: bfloat16, or float32 on the CPU",
    )
    add("--misaligned", action="store_true", help="start collectives' buffers one element off")
    add("--tokens", type=counts, nargs="+", help="per rank; 1..4096 doubles")
    add("--routing", type=str.lower, nargs="+", choices=ROUTINGS, default=ROUTINGS[:1])
    add("--hidden", type=count, default=7168)
    add("--experts", type=count, default=256)
    add("--top-k", type=count, default=8)
    add("--expert-hidden", type=count, help="of the experts in layer and overlap")
    add("--json", type=Path, help="also write the results to this file")
    add("--report", type=Path, help="also write a table, JSON and plots to this folder; needs matplotlib")
    parser.set_defaults(run=run)


def _check(arguments: argparse.Namespace) -> None:
    """Now, and not once the measuring is done."""
    if arguments.top_k > arguments.experts:
        sys.exit(f"--top-k is {arguments.top_k}, but there are only {arguments.experts} experts")
    if arguments.json and not arguments.json.parent.is_dir():
        sys.exit(f"--json names a file in {arguments.json.parent}, which is not a folder")
    if arguments.report and not importlib.util.find_spec("matplotlib"):
        sys.exit("--report draws its plots with matplotlib: pip install matplotlib")
    try:
        if arguments.report:
            arguments.report.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"--report names {arguments.report}, which cannot be a folder: {error.strerror}")


def _become_torchrun(ranks: int) -> None:
    launcher = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    env = {"OMP_NUM_THREADS": "1", **os.environ}
    os.execve(sys.executable, [sys.executable, "-m", *launcher, "-m", "--", "crossdock", *sys.argv[1:]], env)


def _save(report: Report, json: Path | None, folder: Path | None) -> None:
    if json:
        report.save_json(json)
    if folder:
        report.save_json(folder / "report.json")
        from crossdock.bench.plots import save_plots

        report.save_table(folder / "report.md", save_plots(report, folder))


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    arguments.sizes, arguments.tokens = (
        list(dict.fromkeys(amount for each in given or [] for amount in each))
        for given in (arguments.sizes, arguments.tokens)
    )
    if "RANK" not in os.environ and mpi.has_started_us():
        mpi.stand_in_for_torchrun()
    elif "RANK" not in os.environ:
        _become_torchrun(arguments.ranks or max(2, torch.cuda.device_count()))
    if arguments.hosts:
        host = int(os.environ["RANK"]) * arguments.hosts // int(os.environ["WORLD_SIZE"])
        os.environ["CROSSDOCK_HOST_ID"] = f"emulated {host}"
    report, device = Report(), crossdock.init(arguments.device)
    try:
        measure(report, arguments, device)
    except BaseException as error:
        report.notes.append(f"The run ended early, with {error!r}")
        raise
    finally:
        if dist.get_rank() == 0:
            _save(report, arguments.json, arguments.report)
    dist.destroy_process_group()
    if any(OURS in row.wrong for row in report.rows):
        sys.exit("Crossdock gave a wrong result")
