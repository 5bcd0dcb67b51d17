"""The timeline, the counters and the flight recorder."""

import os
from typing import Any

from roundel import _core


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Record a timeline of all ranks in one file on rank 0's host, and end any earlier one.

    Rank 0's call does it for the job. The other ranks may make the call too, to no effect.
    """
    _core.start_timeline(os.fspath(file_path), bool(mark_cycles))


def stop_timeline() -> None:
    """End the timeline, if there is one. When this returns on rank 0, the file is complete."""
    _core.stop_timeline()


def stats() -> dict[str, Any]:
    """Return this rank's counts of operations, bytes and seconds since `init`."""
    return _core.stats()


def dump_recorder(folder: str | os.PathLike[str] = "") -> str:
    """Write this rank's last operations for `roundel report`, and return the file's path.

    The default folder is ROUNDEL_DUMP_DIR.
    """
    return _core.dump_recorder(os.fspath(folder))
