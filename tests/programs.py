"""Whole programs, as users start them."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest


def program(*command, cwd, **env):
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **env}
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=240)


def python(*arguments, cwd, **env):
    return program(sys.executable, *arguments, cwd=cwd, **env)


def torchrun(ranks, *arguments, cwd, **env):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return python(*launcher, f"--nproc-per-node={ranks}", *arguments, cwd=cwd, **env)


def need_namespaces():
    if not shutil.which("ip") or program("unshare", "--map-root-user", "--net", "true", cwd="/").returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")


def on_two_hosts(addresses, *arguments, cwd):
    need_namespaces()
    return program(Path(__file__).with_name("two-hosts"), *addresses, sys.executable, *arguments, cwd=cwd)


def script(folder, source):
    path = folder / "script.py"
    path.write_text(textwrap.dedent(source))
    return path


def output_of(process):
    assert process.returncode == 0, process.stderr
    return process.stdout
