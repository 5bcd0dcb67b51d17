"""Starts the benchmarks' jobs, on this machine or on test hosts."""

import json
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
ROUNDEL_RUN = [sys.executable, "-m", "roundel", "run"]
# Makes glibc keep freed memory. Otherwise page faults change a training step's time by a fifth.
STEADY_MALLOC = ["env", "MALLOC_MMAP_THRESHOLD_=33554432", "MALLOC_TRIM_THRESHOLD_=4294967296"]
TIME_LIMIT = 900


class JobFailed(Exception):
    pass


def run(command: Sequence[object]) -> str:
    """Returns the output without the launcher's tags. It runs in ROOT, for `python -m`."""
    words = [str(word) for word in command]
    # Unlike a kill, the SIGTERM of `timeout` lets a launcher end its ranks.
    limited = ["timeout", "--foreground", "--kill-after=10", str(TIME_LIMIT), *words]
    done = subprocess.run(
        limited, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode:
        output = done.stdout[-2000:] + done.stderr[-2000:]
        raise JobFailed(f"{shlex.join(words)} ended with status {done.returncode}:\n{output}")
    return re.sub(r"(?m)^\[\d+\]<stdout>:", "", done.stdout).strip()


def launch(ranks: int, command: Sequence[object]) -> str:
    return run([*ROUNDEL_RUN, "-np", ranks, *command])


def on_test_hosts(hosts: int, rate: str | None = None) -> list[object]:
    """A prefix that runs a command on the first of that many test hosts. It needs root."""
    return [ROOT / "tests/testbed/hosts", "-n", hosts, *(["-r", rate] if rate else [])]


def json_in(output: str) -> Any:
    return json.loads(output[output.index("{") : output.rindex("}") + 1])
