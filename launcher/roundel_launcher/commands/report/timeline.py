"""Reads a timeline into NumPy arrays, which need far less memory than its JSON."""

import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from roundel_launcher.commands.report.stored import PARSE_ERRORS, field, job_size
from roundel_launcher.common.errors import LaunchError

MAX_EVENT_CHARS = 1 << 16
MAX_DAMAGED = 1000
MAX_VALUE = 2.0**53
WRITING_DELAY = 200e3  # The most microseconds between an event and its being written.
COLLECTIVES = (
    *("allreduce", "allgather", "broadcast", "alltoall", "reducescatter"),
    *("reduce", "gather", "scatter", "send", "receive"),
)
_TRANSFERS = {name.upper(): index for index, name in enumerate(COLLECTIVES)}

# A structured array with at least the fields `rank`, `start` and `length`.
Spans = NDArray[np.void]


@dataclass(frozen=True)
class Timeline:
    job: str
    size: int
    rank_titles: dict[int, str]
    names: list[str]
    operations: Spans  # With `set`, `seq`, and `name` as an index of `names`.
    transfers: Spans  # With `bytes`, and `collective` as an index of COLLECTIVES.
    steps: Spans  # With `step`, which is its number.
    waits: Spans
    blocks: Spans
    gpu_launches: int
    damaged: int
    truncated_at: float | None


class _Table:
    def __init__(self, *columns: str) -> None:
        self.dtype = np.dtype([(name, float) for name in ("rank", "start", "length", *columns)])
        self.width = 3 + len(columns)
        self.values = array("d")

    def add(self, event: Any, *more: float) -> None:
        self.values.fromlist([event["pid"], event["ts"], event["dur"], *more])

    def spans(self, size: int) -> Spans:
        """The rows that are valid in a job of `size` ranks."""
        rows = np.frombuffer(self.values).reshape(-1, self.width)
        is_valid = (np.abs(rows) < MAX_VALUE).all(axis=1) & (rows[:, 2] >= 0)
        is_valid &= np.isin(rows[:, 0], np.arange(size))
        spans: Spans = np.frombuffer(self.values, self.dtype)[is_valid]
        return spans

    def __len__(self) -> int:
        return len(self.values) // self.width


class _Collector:
    def __init__(self) -> None:
        self.operations = _Table("set", "seq", "name")
        self.transfers = _Table("bytes", "collective")
        self.steps = _Table("step")
        self.plain = {"WAIT_FOR_PEERS": _Table(), "BLOCKED": _Table()}
        self.sets: dict[str, int] = {}
        self.names: dict[str, int] = {}
        self.rank_titles: dict[int, str] = {}
        self.gpu_launches = 0
        self.damaged = 0
        self.truncations: list[float] = []

    def take(self, event: Any) -> None:
        name, args = event["name"], event.get("args", ())
        if name in self.plain:
            self.plain[name].add(event)
        elif "seq" in args:
            stem, noname, _ = name.partition(".noname.")
            self.operations.add(
                event,
                self.sets.setdefault(args["set"], len(self.sets)),
                args["seq"],
                self.names.setdefault(f"{stem} (unnamed)" if noname else name, len(self.names)),
            )
        elif name in _TRANSFERS and "bytes" in args:
            if args.get("gpu"):
                self.gpu_launches += 1
            else:
                self.transfers.add(event, args["bytes"], _TRANSFERS[name])
        elif name == "STEP":
            self.steps.add(event, args["step"])
        elif name == "process_name":
            self.rank_titles[field(event, "pid", int)] = field(args, "name", str)
        elif name == "TRUNCATED" and abs(event["ts"]) < MAX_VALUE:
            self.truncations.append(event["ts"])

    def timeline(self, job: str, size: int) -> Timeline:
        tables = [self.operations, self.transfers, self.steps, *self.plain.values()]
        spans = [table.spans(size) for table in tables]
        damaged = self.damaged + sum(map(len, tables)) - sum(map(len, spans))
        end = min(self.truncations, default=None)
        if end is not None:
            end = _complete_until(end, spans[-1])
            spans = [each[each["start"] + each["length"] <= end] for each in spans]
        operations, transfers, steps, waits, blocks = spans
        return Timeline(
            job,
            size,
            self.rank_titles,
            list(self.names),
            operations,
            transfers,
            steps,
            waits,
            blocks,
            self.gpu_launches,
            damaged,
            end,
        )


def _complete_until(cut: float, blocks: Spans) -> float:
    """The time up to which a truncated timeline is complete.

    After it, a rank's transfers may lack their BLOCKED events, and so would count as hidden.
    """
    ranks, places = np.unique(blocks["rank"], return_inverse=True)
    latest = np.zeros(len(ranks))
    np.maximum.at(latest, places, blocks["start"] + blocks["length"])
    return max(float(latest.min(initial=cut)), cut - WRITING_DELAY)


def read(path: Path) -> Timeline:
    collector = _Collector()
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        events = _events(file)
        try:
            header = (next(events, None) or {}).get("args")
            size, job = job_size(header, "timeline", path), field(header, "job", str)
        except PARSE_ERRORS as error:
            raise LaunchError(
                f"cannot read {path}: {error}; record one with ROUNDEL_TIMELINE"
            ) from None
        for event in events:
            try:
                collector.take(event)
            except PARSE_ERRORS:
                collector.damaged += 1
                if collector.damaged > MAX_DAMAGED:
                    raise LaunchError(
                        f"cannot read {path}: more than {MAX_DAMAGED} of its events are damaged"
                    ) from None
    timeline = collector.timeline(job, size)
    if len(timeline.operations) == 0:
        raise LaunchError(
            f"{path} holds no operation, because none ended during the recording; record for "
            "longer, or ask `roundel status` whether the job is stuck"
        )
    return timeline


def _events(file: TextIO) -> Iterator[Any]:
    """Yield each object of a JSON array that may be unterminated, or None for a damaged one."""
    decode = json.JSONDecoder().raw_decode
    text, is_at_end = "", False
    while not is_at_end:
        more = file.read(4 * MAX_EVENT_CHARS)
        text, is_at_end = text + more, not more
        # An event that starts after `limit` may end in the next chunk.
        limit = len(text) if is_at_end else max(len(text) - MAX_EVENT_CHARS, 0)
        end = 0
        while (start := text.find("{", end, limit)) >= 0:
            try:
                event, end = decode(text, start)
            except (ValueError, RecursionError):
                event, end = None, text.find("\n", start) + 1 or len(text)
            yield event
        text = text[max(end, limit) :]
