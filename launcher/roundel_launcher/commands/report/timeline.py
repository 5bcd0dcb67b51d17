"""Reads a timeline into columns of numbers, which take a fraction of its size."""

import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from roundel_launcher.commands.report.stored import DAMAGE, field, job_size
from roundel_launcher.common.errors import LaunchError

LONGEST_EVENT = 1 << 16
MOST_DAMAGED = 1000
LATEST = 2.0**53
WRITING_DELAY = 200e3  # At most, in microseconds from an event to its line.
COLLECTIVES = (
    *("allreduce", "allgather", "broadcast", "alltoall", "reducescatter"),
    *("reduce", "gather", "scatter", "send", "receive"),
)
_TRANSFERS = {name.upper(): index for index, name in enumerate(COLLECTIVES)}

# An array with the fields `rank`, `start` and `length`, and maybe more.
Spans = NDArray[np.void]


@dataclass(frozen=True)
class Timeline:
    job: str
    size: int
    rank_titles: dict[int, str]
    names: list[str]
    operations: Spans  # With `set`, `seq`, and `name` as an index of `names`.
    transfers: Spans  # With `bytes`, and `collective` as an index of COLLECTIVES.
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
        """Those that make sense."""
        rows = np.frombuffer(self.values).reshape(-1, self.width)
        is_sound = (np.abs(rows) < LATEST).all(axis=1) & (rows[:, 2] >= 0)
        is_sound &= np.isin(rows[:, 0], np.arange(size))
        spans: Spans = np.frombuffer(self.values, self.dtype)[is_sound]
        return spans

    def __len__(self) -> int:
        return len(self.values) // self.width


class _Collector:
    def __init__(self) -> None:
        self.operations = _Table("set", "seq", "name")
        self.transfers = _Table("bytes", "collective")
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
        elif name == "process_name":
            self.rank_titles[field(event, "pid", int)] = field(args, "name", str)
        elif name == "TRUNCATED" and abs(event["ts"]) < LATEST:
            self.truncations.append(event["ts"])

    def timeline(self, job: str, size: int) -> Timeline:
        tables = [self.operations, self.transfers, *self.plain.values()]
        spans = [table.spans(size) for table in tables]
        damaged = self.damaged + sum(map(len, tables)) - sum(map(len, spans))
        end = min(self.truncations, default=None)
        if end is not None:
            end = _whole_until(end, spans[-1])
            spans = [each[each["start"] + each["length"] <= end] for each in spans]
        operations, transfers, waits, blocks = spans
        return Timeline(
            job,
            size,
            self.rank_titles,
            list(self.names),
            operations,
            transfers,
            waits,
            blocks,
            self.gpu_launches,
            damaged,
            end,
        )


def _whole_until(cut: float, blocks: Spans) -> float:
    """A rank's last transfers may be written without its last blocks, and would seem hidden."""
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
        except DAMAGE as error:
            raise LaunchError(
                f"cannot read {path}: {error}; record one with ROUNDEL_TIMELINE"
            ) from None
        for event in events:
            try:
                collector.take(event)
            except DAMAGE:
                collector.damaged += 1
                if collector.damaged > MOST_DAMAGED:
                    raise LaunchError(
                        f"cannot read {path}: more than {MOST_DAMAGED} of its events are damaged"
                    ) from None
    timeline = collector.timeline(job, size)
    if len(timeline.operations) == 0:
        raise LaunchError(f"{path} holds no operation; none ended while it was recorded")
    return timeline


def _events(file: TextIO) -> Iterator[Any]:
    """Each object of an array that may never end, and None for one that is damaged."""
    decode = json.JSONDecoder().raw_decode
    text, is_whole = "", False
    while not is_whole:
        more = file.read(4 * LONGEST_EVENT)
        text, is_whole = text + more, not more
        # What starts after this may end in the next piece.
        limit = len(text) if is_whole else max(len(text) - LONGEST_EVENT, 0)
        end = 0
        while (start := text.find("{", end, limit)) >= 0:
            try:
                event, end = decode(text, start)
            except (ValueError, RecursionError):
                event, end = None, text.find("\n", start) + 1 or len(text)
            yield event
        text = text[max(end, limit) :]
