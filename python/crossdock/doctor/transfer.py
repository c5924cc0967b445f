"""A short transfer on a real group, with every element checked."""

from datetime import timedelta

import torch
import torch.distributed as dist

import crossdock
from crossdock.doctor.report import Finding

# Long enough to take several slots, and odd so that it has a tail.
ELEMENTS = 300_001


def compare(what: str, found: torch.Tensor, expected: torch.Tensor) -> Finding:
    if wrong := int((found != expected).sum()):
        fix = "try CROSSDOCK_PEER_ACCESS=0, then CROSSDOCK_NETWORK=tcp, to find the link that corrupts data"
        return Finding("problem", "transfer", f"{what}: {wrong} of {len(expected)} elements are wrong", fix)
    return Finding("ok", "transfer", f"{what}: all {len(expected)} elements are right")


def _exchange(device: str, rank: int, size: int) -> list[Finding]:
    # Made and compared on the CPU, so that only Crossdock's kernels are on trial.
    positions = torch.arange(1, ELEMENTS + 1)
    total, sent, received = ((positions * factor).to(device) for factor in (rank + 1, rank + 1, 0))
    left, right = (rank - 1) % size, (rank + 1) % size
    dist.all_reduce(total)
    crossdock.check()
    # On CUDA, a pair's first message takes another route than its later ones.
    for outgoing, incoming in zip(sent.chunk(2), received.chunk(2), strict=True):
        ring = [dist.P2POp(dist.isend, outgoing, right), dist.P2POp(dist.irecv, incoming, left)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        crossdock.check()
    return [
        compare(f"all_reduce on {device}", total.cpu(), positions * sum(range(size + 1))),
        compare(f"send/recv ring on {device}", received.cpu(), positions * (left + 1)),
    ]


def check_link(network: str | None, tcp_only: bool) -> Finding:
    if network == "tcp" and not tcp_only:
        fix = "RDMA is faster: run again with CROSSDOCK_NETWORK=verbs to learn what stops it"
        return Finding("remark", "link", "the hosts meet over tcp", fix)
    return Finding("ok", "link", f"the hosts meet over {network}" if network else "shared memory on one host")


def examine(
    store: dist.Store, rank: int, size: int, timeout: timedelta, devices: list[str], tcp_only: bool
) -> list[Finding]:
    findings = []
    options = crossdock.Options(on_error="raise")
    try:
        dist.init_process_group(
            "crossdock", store=store, rank=rank, world_size=size, timeout=timeout, pg_options=options
        )
        for device in devices:
            findings += _exchange(device, rank, size)
        findings.append(check_link(crossdock.stats()["network"], tcp_only))
    except Exception as error:
        fix = "do as the message says, or look it up in docs/troubleshooting.md"
        findings.append(Finding("problem", "transfer", f"failed: {error}".splitlines()[0], fix))
    if dist.is_initialized():
        dist.destroy_process_group()
    return findings
