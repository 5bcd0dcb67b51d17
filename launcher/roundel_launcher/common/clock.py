"""The clock for the launcher's timeouts, and the settings that give them."""

import math
import time

from roundel import _core

# A Clock must be read at least this often. A gap over MAX_STEP counts as a suspension.
TICK = 0.25
MAX_STEP = 1.0
# The launcher waits this much longer for a host than the ranks do, so that their errors come first.
HEAD_START_OF_RANKS = 5.0


class Clock:
    """Stands still while this process is suspended, so that no timeout expires on resuming."""

    def __init__(self) -> None:
        self._last_read = time.monotonic()
        self._seconds = 0.0

    def now(self) -> float:
        before, self._last_read = self._last_read, time.monotonic()
        self._seconds += min(self._last_read - before, MAX_STEP)
        return self._seconds


def grace_period() -> float:
    return _seconds_in("ROUNDEL_GRACE_PERIOD")


def heartbeat_timeout() -> float:
    """How long the driver and an agent may hear nothing from each other."""
    return peer_timeout() + HEAD_START_OF_RANKS


def peer_timeout() -> float:
    return _seconds_in("ROUNDEL_PEER_TIMEOUT") or math.inf


def start_timeout() -> float:
    return _seconds_in("ROUNDEL_START_TIMEOUT")


def _seconds_in(name: str) -> float:
    (typed,) = (setting.value for setting in _core.settings() if setting.name == name)
    return float(typed.strip().rstrip("sS"))
