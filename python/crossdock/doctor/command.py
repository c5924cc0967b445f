"""Examine this host, or under torchrun every rank, and run a short checked transfer."""

import argparse
import os
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from crossdock.doctor import gpus, meeting, nics, transfer, versions
from crossdock.doctor.report import Finding, Report, name_ranks


def seconds(text: str) -> timedelta:
    if not 1 <= float(text) <= 86400:
        raise argparse.ArgumentTypeError(f"must be from 1 to 86400 seconds, not {text}")
    return timedelta(seconds=float(text))


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print the report as JSON")
    add("--timeout", type=seconds, default="30", help="seconds to wait for a rank; default: %(default)s")
    parser.set_defaults(run=run)


def _missing(ranks: list[int], what: str) -> Finding:
    fix = "start the doctor on every host and read that rank's own output; if it is slow, raise --timeout"
    return Finding("problem", "ranks", f"{name_ranks(ranks)} {what}", fix)


def run(arguments: argparse.Namespace) -> None:
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    timeout = arguments.timeout
    tcp_only = os.environ.get("CROSSDOCK_NETWORK", "").strip().lower() == "tcp"
    about_gpus, gpu = gpus.examine()
    mine = [*versions.examine(), *about_gpus, *nics.examine(Path("/sys"), nics.memlock_limit(), tcp_only)]
    store = None
    try:
        store = meeting.open_store(rank, size, timeout)
        joined = meeting.gather(store, "joined", rank, gpu, range(size), timeout)
        all_gpus = [gpus.Gpu(*note) for note in joined.values() if note]
        if gpu:
            mine.append(gpus.check_sharing(gpu, all_gpus))
        if absent := [each for each in range(size) if each not in joined]:
            mine.append(_missing(absent, f"did not join within {timeout.total_seconds():g} s"))
        else:
            if 0 < len(all_gpus) < size:
                mine.append(Finding("remark", "transfer", "not tried on cuda, as some ranks have no GPU"))
            devices = ["cpu", "cuda"] if len(all_gpus) == size else ["cpu"]
            mine += transfer.examine(store, rank, size, timeout, devices, tcp_only)
        # A rank that failed at once must outwait the others' timeouts.
        notes = meeting.gather(store, "examined", rank, mine, joined, 3 * timeout)
        findings = {each: [Finding(*fields) for fields in note] for each, note in notes.items()}
        if lost := [each for each in joined if each not in notes]:
            findings = {each: [*own, _missing(lost, "stopped answering")] for each, own in findings.items()}
    except (dist.DistError, KeyError) as error:
        fix = "start rank 0's host too, and see that MASTER_ADDR and MASTER_PORT are set and reachable"
        text = f"the store cannot be reached: {error}".splitlines()[0]
        store, findings = None, {rank: [*mine, Finding("problem", "ranks", text, fix)]}

    report = Report(findings)
    if rank == report.examined[0]:
        print(report.as_json() if arguments.json else report.as_text(), flush=True)
    if store is not None:
        # torchrun ends all ranks when one fails, so none leaves before the report is out.
        with suppress(dist.DistError):
            meeting.gather(store, "printed", rank, None, findings, timeout)
    sys.exit(1 if report.problems else 0)
