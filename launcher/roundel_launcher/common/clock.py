"""Time as the launcher's limits count it."""

import math
import time

from roundel import _core

# Whoever keeps a Clock reads it at least this often.
TICK = 0.25
LONGEST_STEP = 1.0
# Ranks that lose a host get this long to say so, before the launcher acts on the same silence.
HEAD_START_OF_RANKS = 5.0


class Clock:
    """Stands still while this process is suspended, so that no limit has run out on waking."""

    def __init__(self) -> None:
        self._last_read = time.monotonic()
        self._seconds = 0.0

    def now(self) -> float:
        before, self._last_read = self._last_read, time.monotonic()
        self._seconds += min(self._last_read - before, LONGEST_STEP)
        return self._seconds


def grace_period() -> float:
    return _seconds_in("ROUNDEL_GRACE_PERIOD")


def longest_silence() -> float:
    """How long the launcher and a host's agent may hear nothing of each other."""
    return peer_timeout() + HEAD_START_OF_RANKS


def peer_timeout() -> float:
    return _seconds_in("ROUNDEL_PEER_TIMEOUT") or math.inf


def start_timeout() -> float:
    return _seconds_in("ROUNDEL_START_TIMEOUT")


def _seconds_in(name: str) -> float:
    (typed,) = (setting.value for setting in _core.settings() if setting.name == name)
    return float(typed.strip().rstrip("sS"))
