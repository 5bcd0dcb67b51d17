"""Words for a job, and for the operations in its ranks' answers."""

import shlex
import textwrap

from roundel_launcher.commands.live.client import Json
from roundel_launcher.common.text import counted

NO_LOCAL_ANSWER = "No rank on this host answers, so those on other hosts could not be asked."


def job_title(job: Json) -> str:
    size = "" if job["size"] is None else f", {counted(job['size'], 'rank')}"
    return f"job {job['job']}{size}: {textwrap.shorten(shlex.join(job['command']), 80)}"


def operation_label(operation: Json) -> str:
    if operation["name"]:
        return f"{operation['op']} {operation['name']!r}"
    details = f" of {operation['dtype']} {operation['shape']}" if "dtype" in operation else ""
    return f"{operation['op']}{details}"


def seconds_since(rank: Json, time: int) -> float:
    """`time` is one of the times in that rank's answer, which are by its host's clock."""
    return max(float(rank["time"] - time) / 1e6, 0.0)


def duration_text(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
