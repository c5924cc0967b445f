"""A pool of processes that run a test's function as the ranks of a fresh group."""

import contextlib
import multiprocessing
import os
import random
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.connection import wait

import crossdock
import torch
import torch.distributed as dist

# Importing PyTorch once, before forking, saves seconds for each rank.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "crossdock", "pytest"])


@dataclass
class SeamOptions(crossdock.Options):
    """Reaches the settings that only tests may change."""

    seams: dict = field(default_factory=dict)

    def _settings(self):
        settings = super()._settings()
        for name, value in self.seams.items():
            setattr(settings, name, value)
        return settings


@dataclass
class Rank:
    rank: int
    size: int
    device: torch.device
    store_path: str | int  # a file, or a port on loopback
    hosts: list  # of each rank

    def __post_init__(self):
        self._random = random.Random(self.rank)

    @property
    def spans_hosts(self):
        return len(set(self.hosts)) > 1

    def by_host(self):
        """The ranks of each host."""
        return [[r for r in range(self.size) if self.hosts[r] == host] for host in dict.fromkeys(self.hosts)]

    def dawdle(self):
        """Now and then falls behind the others, on the host or on the GPU."""
        if self._random.random() < 0.25:
            if self.device.type == "cuda" and self._random.random() < 0.5:
                torch.cuda._sleep(self._random.randrange(2_000_000))
            else:
                time.sleep(self._random.random() * 0.004)

    def store(self):
        if isinstance(self.store_path, int):
            return dist.TCPStore("127.0.0.1", self.store_path)
        return dist.FileStore(self.store_path, -1)

    def join(self, backend="crossdock", seconds=60, **options):
        seams = options.pop("seams", {})
        dist.init_process_group(
            backend,
            store=self.store(),
            rank=self.rank,
            world_size=self.size,
            timeout=timedelta(seconds=seconds),
            pg_options=SeamOptions(seams=seams, **options) if "crossdock" in backend else None,
        )


def run_rank(function, arguments, rank, hosts, device_type, store_path, join):
    os.environ["CROSSDOCK_HOST_ID"] = hosts[rank]
    device = torch.device(device_type)
    if device_type == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    me = Rank(rank, len(hosts), device, store_path, hosts)
    try:
        if join is not None:
            me.join(**join)
        return function(me, *arguments)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def serve(connection):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["CROSSDOCK_ON_ERROR"] = "raise"
    while job := connection.recv():
        try:
            connection.send((True, run_rank(*job)))
        except BaseException:
            connection.send((False, traceback.format_exc()))


def served_store():
    """Unlike a file, it cannot be left locked by a rank that is stopped."""
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


class Pool:
    def __init__(self):
        self._workers = []
        self._unanswered = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # The others leave by themselves, because a kill can harm MPS.
        for rank in self._unanswered:
            self._workers[rank][0].kill()
        self.close()

    def start(self, function, hosts, device_type, store, *arguments, join=()):
        """`hosts` has each rank's host id. `join` holds options for the group, or is None for no group."""
        while len(self._workers) < len(hosts):
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(target=serve, args=(theirs,))
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        options = None if join is None else dict(join)
        for rank in range(len(hosts)):
            self._workers[rank][1].send((function, arguments, rank, hosts, device_type, store, options))
            self._unanswered.add(rank)

    def outcome(self, rank, seconds=3000):
        """Whether it returned, and what; or else why not."""
        connection = self._workers[rank][1]
        try:
            if not wait([connection], seconds):
                return False, "no answer"
            self._unanswered.discard(rank)
            return connection.recv()
        except EOFError:
            return False, "the process ended"

    def results(self, ranks, seconds=3000):
        outcomes = {rank: self.outcome(rank, seconds) for rank in ranks}
        failures = [f"rank {rank}: {text}" for rank, (ok, text) in outcomes.items() if not ok]
        assert not failures, "\n".join(failures)
        return [result for _, result in outcomes.values()]

    def run(self, function, hosts, device_type, *arguments, join=()):
        """Returns each rank's result."""
        with tempfile.TemporaryDirectory() as folder:
            self.start(function, hosts, device_type, f"{folder}/store", *arguments, join=join)
            try:
                return self.results(range(len(hosts)))
            except BaseException:
                self.close()
                raise

    def close(self):
        for _, connection in self._workers:
            with contextlib.suppress(OSError):
                connection.send(None)
        for process, _ in self._workers:
            process.join(10)
            process.kill()
        self._workers, self._unanswered = [], set()
