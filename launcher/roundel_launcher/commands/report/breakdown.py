"""Divides a rank's time into computing, communication and waiting."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundel_launcher.commands.report.timeline import Spans

Numbers = NDArray[Any]


@dataclass(frozen=True)
class TimeBreakdown:
    """How a rank spent its time, in microseconds. The parts do not overlap."""

    computing: float
    hidden: float
    exposed: float
    waiting: float
    negotiating: float

    def total(self) -> float:
        return float(sum(vars(self).values()))


def by_rank(spans: Spans, ranks: Numbers) -> list[Spans]:
    spans = spans[np.argsort(spans["rank"], kind="stable")]
    lows, highs = np.searchsorted(spans["rank"], [ranks, ranks + 1])
    return [spans[low:high] for low, high in zip(lows, highs, strict=True)]


def covered(edges: Numbers, *tables: Spans) -> Numbers:
    """For each interval between edges, the time that any span covers. Overlaps count once."""
    starts = np.concatenate([each["start"] for each in tables])
    if len(starts) == 0:
        return np.zeros(len(edges) - 1)
    order = np.argsort(starts)
    ends = np.concatenate([each["start"] + each["length"] for each in tables])
    ends = np.maximum.accumulate(ends[order])
    starts = np.maximum(starts[order], np.r_[-np.inf, ends[:-1]])
    # The spans are now disjoint. Sum those that start before each edge, minus any part after it.
    started = np.searchsorted(starts, edges)
    beyond = np.maximum(np.r_[-np.inf, ends][started] - edges, 0)
    so_far: Numbers = np.r_[0, np.cumsum(ends - starts)][started] - beyond
    return np.diff(so_far)


def break_down(edges: Numbers, transfers: Spans, waits: Spans, blocks: Spans) -> Numbers:
    """For each interval between edges, a row with the fields of `TimeBreakdown`."""
    moving, blocked = covered(edges, transfers), covered(edges, blocks)
    busy = covered(edges, transfers, blocks)
    # Time in which it was blocked, but neither transferring nor waiting for peers.
    negotiating = covered(edges, transfers, waits, blocks) - covered(edges, transfers, waits)
    parts = (
        np.diff(edges) - busy,
        busy - blocked,
        moving + blocked - busy,
        busy - moving - negotiating,
        negotiating,
    )
    rows: Numbers = np.maximum(np.stack(parts, axis=1), 0)
    return rows
