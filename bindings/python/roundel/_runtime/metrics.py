"""Runs `roundel metrics` beside rank 0, if ROUNDEL_METRICS_PORT asks for it.

In a process of its own it never waits for the program's GIL, and still answers if rank 0 freezes.
"""

import os
import subprocess
import sys

from roundel import _core
from roundel._runtime import settings

_exporter: subprocess.Popen[bytes] | None = None


def start() -> None:
    global _exporter
    port = settings.text("ROUNDEL_METRICS_PORT")
    if _core.rank() != 0 or int(port) == 0:
        return
    address = settings.text("ROUNDEL_METRICS_ADDRESS")
    flags = [f"--port={port}", f"--address={address}", f"--pid={os.getpid()}"]
    command = [sys.executable, "-m", "roundel", "metrics", *flags, _core.job_id()]
    _exporter = subprocess.Popen(command, stdin=subprocess.DEVNULL)


def stop() -> None:
    """Waits until the port is free, since the next `init` may need it."""
    global _exporter
    if _exporter is not None:
        _exporter.kill()
        _exporter.wait()
        _exporter = None
