"""How many cores this process may really use."""

import os
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The cpuset's size, or the tightest CPU quota of this cgroup and those above it."""
    return max(1, int(min([len(os.sched_getaffinity(0)), *_quotas(root)])))


def _quotas(root: Path) -> list[float]:
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 has one tree with no controller's name. A container sees only the tree's top.
        tree = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        relative = Path(group.lstrip("/"))
        for folder in (tree / part for part in (relative, *relative.parents)):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = " ".join(_read(folder / name) for name in files).split()
            if words and words[0].isdigit():
                quotas.append(int(words[0]) / int(words[1]))
    return quotas


def _read(path: Path) -> str:
    return path.read_text() if path.is_file() else ""
