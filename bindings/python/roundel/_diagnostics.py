"""The timeline, the counters and the flight recorder."""

import os
from typing import Any

from roundel import _core


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    _core.start_timeline(os.fspath(file_path), mark_cycles)


def stop_timeline() -> None:
    _core.stop_timeline()


def stats() -> dict[str, Any]:
    return _core.stats()


def dump_recorder(folder: str | os.PathLike[str] = "") -> str:
    return _core.dump_recorder(os.fspath(folder))
