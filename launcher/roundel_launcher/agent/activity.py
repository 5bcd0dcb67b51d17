"""Tells ranks that may be writing a checkpoint from ranks that plainly do nothing."""

import contextlib
import math
import re
from collections.abc import Container, Iterable
from pathlib import Path

from roundel_launcher.agent import processes
from roundel_launcher.agent.workers import Rank

SECONDS_BETWEEN_LOOKS = 0.5


class Activity:
    """Work is CPU time, a byte read or written, a wait for a disk, or a process that is new."""

    def __init__(self) -> None:
        self._counters: dict[int, tuple[int, int]] | None = None
        self._looked_at = -math.inf

    def has_seen_work(self, ranks: Iterable[Rank], in_init: Container[int], now: float) -> bool:
        """Since the last look, by the ranks or by anything that they started.

        The processes of `in_init` only seem to work, since MPI_Init polls.
        """
        if now < self._looked_at + SECONDS_BETWEEN_LOOKS:
            return False
        self._looked_at = now
        family = processes.descendants([rank.keeper for rank in ranks])
        family = [process for process in family if process.pid not in in_init]
        before = self._counters
        self._counters = {each.pid: (each.cpu_ticks, _bytes_moved(each.pid)) for each in family}
        has_counted = before is not None and not self._counters.items() <= before.items()
        return has_counted or any(process.is_in_io for process in family)


def _bytes_moved(pid: int) -> int:
    with contextlib.suppress(OSError):
        return sum(
            map(int, re.findall(r"(?m)^[rw]char: (\d+)", Path(f"/proc/{pid}/io").read_text()))
        )
    return 0
