"""Runs distributed_test, from the installed PyTorch, on Crossdock with three ranks on the CPU.

The suite decides at import which tests a backend's name gets. So it is imported as gloo and as mpi, each
test is taken from the first that has it, and every test then runs on the real backend.
"""

import argparse
import collections
import importlib
import multiprocessing
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

RANKS = 3
SECONDS_PER_TEST = 60
SUITE = "torch.testing._internal.distributed.distributed_test"

os.environ.update(
    WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"
)
# The suite skips everything if it sees fewer GPUs than ranks. Naming C++ frames takes seconds.
os.environ.update(CUDA_VISIBLE_DEVICES="", TORCH_DISABLE_ADDR2LINE="1")

# Before the ranks are forked, so that it is paid for once.
import crossdock  # noqa: E402, F401
import torch._dynamo  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.testing._internal import common_distributed  # noqa: E402

SKIPS = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}


def load_as(persona):
    os.environ["BACKEND"] = persona
    sys.modules.pop(SUITE, None)
    with mock.patch.object(dist, "is_mpi_available", return_value=True):
        module = importlib.import_module(SUITE)
    os.environ["BACKEND"] = module.BACKEND = "crossdock"
    for kind in ("", "CUDA_", "SEND_RECV_"):
        getattr(module, f"{kind}PROFILING_SUPPORTED_BACKENDS").append("crossdock")
    bases = module.TestDistBackend, module.DistributedTest._DistTestBase
    return type("Suite", bases, {"module": module, "persona": persona})


def runnable_tests():
    # Its subgroups need three ranks, but it asks for eight.
    common_distributed.skip_if_small_worldsize = lambda test: test
    for backends in common_distributed.DistTestCases.backend_feature.values():
        backends.add("crossdock")
    return {
        name: suite
        for suite in [load_as("gloo"), load_as("mpi")][::-1]
        for name in dir(suite)
        if name.startswith("test_") and not getattr(getattr(suite, name), "__unittest_skip__", False)
    }


def run_rank(suite, name, rank, folder, pipe, hosts):
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ["CROSSDOCK_HOST_ID"] = hosts[rank]
    # Where pickle looks for the suite's classes.
    sys.modules[SUITE] = suite.module
    suite.module.INIT_METHOD = os.environ["INIT_METHOD"]
    if name.startswith("test_accumulate_gradients"):
        # These make their model only for a backend that they know. The group exists by then.
        suite.run_test = mock.patch.object(suite.module, "BACKEND", suite.persona)(suite.run_test)
    suite._run(rank, name, str(folder / "store"), pipe)


def run_test(suite, name, hosts):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for part in ("barrier", "test_dir", "init_dir"):
            (folder / part).mkdir()
        os.environ.update(TEMP_DIR=temporary, INIT_METHOD=f"file://{folder}/init_dir/shared_init_file")
        context = multiprocessing.get_context("fork")
        pipes = [context.Pipe() for _ in range(RANKS)]
        ranks = [
            context.Process(target=run_rank, args=(suite, name, rank, folder, pipes[rank][1], hosts))
            for rank in range(RANKS)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + SECONDS_PER_TEST
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
        codes = {process.exitcode for process in ranks}
        if codes <= {0, *SKIPS}:
            return "passed" if codes == {0} else "skipped"
        for rank, (pipe, _) in enumerate(pipes):
            said = (
                pipe.recv() if pipe.poll() else (folder / f"{rank}.log").read_text(errors="replace")[-3000:]
            )
            print(f"{name}, rank {rank}, status {ranks[rank].exitcode}:\n{said}", flush=True)
        return "failed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--hosts", nargs="+", default=["aaa"], help="a run for each: a letter for each rank's host"
    )
    parser.add_argument("--only", default="", help="a pattern in the names of the tests to run")
    parser.add_argument("--at-least", type=int, default=120, help="passes in each run")
    arguments = parser.parse_args()
    tests = {name: suite for name, suite in runnable_tests().items() if re.search(arguments.only, name)}
    for hosts in arguments.hosts:
        counts = collections.Counter(run_test(suite, name, hosts) for name, suite in sorted(tests.items()))
        print(f"PyTorch {torch.__version__} on hosts {hosts}: {dict(counts)}", flush=True)
        if counts["failed"] or counts["passed"] < arguments.at_least:
            sys.exit(1)


if __name__ == "__main__":
    main()
