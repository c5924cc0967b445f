"""Whole programs, as users start them."""

import os
import subprocess
import sys
import textwrap


def python(*arguments, cwd, **env):
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **env}
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=env, capture_output=True, text=True, timeout=240
    )


def torchrun(ranks, *arguments, cwd, **env):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return python(*launcher, f"--nproc-per-node={ranks}", *arguments, cwd=cwd, **env)


def script(folder, source):
    path = folder / "script.py"
    path.write_text(textwrap.dedent(source))
    return path


def output_of(process):
    assert process.returncode == 0, process.stderr
    return process.stdout
