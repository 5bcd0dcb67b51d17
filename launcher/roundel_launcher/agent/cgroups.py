"""Reads this process's cgroup: how many cores it may use, and how often memory ran out."""

import os
import re
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The cpuset's size, or the tightest CPU quota of this cgroup and those above it."""
    limits: list[float] = [len(os.sched_getaffinity(0))]
    for folder in _folders(root, "cpu"):
        words = _read(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us").split()
        if words and words[0].isdigit():
            limits.append(int(words[0]) / int(words[1]))
    return max(1, int(min(limits)))


def oom_kills(root: Path = Path("/")) -> int:
    """How many processes of this cgroup the kernel has killed for lack of memory."""
    for folder in _folders(root, "memory"):
        counts = _read(folder, "memory.events", "memory.oom_control")
        if kills := re.search(r"(?m)^oom_kill (\d+)", counts):
            return int(kills[1])
    return 0


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """This cgroup's and those above it, of which a container may see only the top."""
    for line in _read(root, "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        # Version 1 has a tree for each controller. Version 2 has one tree, and names none.
        if not controllers or controller in controllers.split(","):
            tree = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(group.lstrip("/"))
            yield from (tree / part for part in (relative, *relative.parents))


def _read(folder: Path, *names: str) -> str:
    return "".join(
        (folder / name).read_text() for name in names if os.access(folder / name, os.R_OK)
    )
