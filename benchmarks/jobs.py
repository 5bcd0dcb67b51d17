"""Starts the benchmarks' jobs, on this machine or on test hosts."""

import json
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROUNDEL_RUN = [sys.executable, "-m", "roundel", "run"]
# Page faults from glibc returning memory move a training step by a fifth, so all run without them.
STEADY_MALLOC = ["env", "MALLOC_MMAP_THRESHOLD_=33554432", "MALLOC_TRIM_THRESHOLD_=4294967296"]
TIME_LIMIT = 900


class JobFailed(Exception):
    pass


def run(command: Sequence[object]) -> str:
    """What the command printed, without the launcher's tags."""
    words = [str(word) for word in command]
    # Unlike a kill, the SIGTERM of `timeout` lets a launcher end its ranks.
    limited = ["timeout", "--foreground", "--kill-after=10", str(TIME_LIMIT), *words]
    done = subprocess.run(limited, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        output = done.stdout[-2000:] + done.stderr[-2000:]
        raise JobFailed(f"{shlex.join(words)} ended with status {done.returncode}:\n{output}")
    return re.sub(r"(?m)^\[\d+\]<stdout>:", "", done.stdout).strip()


def launch(ranks: int, command: Sequence[object]) -> str:
    return run([*ROUNDEL_RUN, "-np", ranks, *command])


def on_test_hosts(hosts: int, rate: str | None = None) -> list[object]:
    """What to put before a command, to run it on node1 of that many. It needs root."""
    return [HERE.parent / "tests/testbed/hosts", "-n", hosts, *(["-r", rate] if rate else [])]


def json_in(output: str) -> Any:
    return json.loads(output[output.index("{") : output.rindex("}") + 1])
