"""What passes between the caller and the ranks.

The call goes to rank 0's standard input, or in an elastic job to every worker's, and an outcome
comes back in marked lines of a rank's standard output. The launcher carries both inside ssh, so no
file or port is needed.
"""

import base64
import json
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

# In base 64 and with its mark, a piece is short enough for a pipe to keep it whole.
PIECE_BYTES = 2970


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    # The result or the exception, still pickled: the caller may lack what it takes to load it.
    pickled: bytes
    # Empty if the function returned.
    error: str = ""
    traceback: str = ""
    # A RoundelInternalError often only follows from another rank's error.
    is_internal: bool = False
    # The worker's last rank. In an elastic job, the tag of its lines is not its rank.
    rank: int = 0
    # If set, `pickled` is a value from `ray_logger.log`, and the function is still running.
    is_log: bool = False


def lines_of(outcome: Outcome, mark: bytes) -> Iterator[bytes]:
    """The last line holds only the mark."""
    head = [len(outcome.pickled), outcome.error, outcome.traceback, outcome.is_internal]
    data = json.dumps([*head, outcome.rank, outcome.is_log]).encode() + b"\n" + outcome.pickled
    for start in range(0, len(data) + PIECE_BYTES, PIECE_BYTES):
        yield mark + base64.b64encode(data[start : start + PIECE_BYTES]) + b"\n"


class Inbox:
    """`outcomes` are in the order in which they came."""

    def __init__(self, on_log: Callable[[Any], None] | None = None) -> None:
        self.outcomes: dict[int, Outcome] = {}
        self._on_log = on_log
        self._unfinished: dict[int, bytearray] = {}

    def add(self, rank: int, after_mark: bytes) -> None:
        """An outcome that the program's own output has cut into counts as never sent."""
        if piece := after_mark.strip():
            self._unfinished.setdefault(rank, bytearray()).extend(piece)
        elif rank in self._unfinished:
            try:
                outcome = _decode(base64.b64decode(self._unfinished.pop(rank)))
            except (ValueError, RecursionError):
                return
            if not outcome.is_log:
                self.outcomes[rank] = outcome
            elif self._on_log:
                self._on_log(pickle.loads(outcome.pickled))


def _decode(data: bytes) -> Outcome:
    head, _, pickled = data.partition(b"\n")
    match json.loads(head):
        case [int(size), str(error), str(trace), bool(is_internal), int(rank), bool(is_log)]:
            if size == len(pickled):
                return Outcome(pickled, error, trace, is_internal, rank, is_log)
    raise ValueError("not an outcome")
