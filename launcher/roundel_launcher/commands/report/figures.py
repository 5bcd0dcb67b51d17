"""Computes a timeline's figures: stragglers, overlap of communication, and bandwidth."""

from dataclasses import dataclass

import numpy as np

from roundel_launcher.commands.report import steps
from roundel_launcher.commands.report.breakdown import (
    Numbers,
    TimeBreakdown,
    break_down,
    by_rank,
    covered,
)
from roundel_launcher.commands.report.timeline import COLLECTIVES, Spans, Timeline

PERIODS = 60
MAX_NAMES = 8
# A rank that delays the others for less than this fraction of the time is not a straggler.
STRAGGLER_THRESHOLD = 0.05


@dataclass(frozen=True)
class RankFigures:
    rank: int
    title: str
    # The time in which a peer had submitted an operation and this rank had not.
    behind: float
    behind_by_period: list[float]  # As a fraction of each period.
    last_share: float  # The fraction of its collectives that it was the last to submit.
    breakdown: TimeBreakdown


@dataclass(frozen=True)
class Delay:
    """How long the operations with one name waited for their last rank."""

    name: str
    count: int
    spread: float  # From the first submission to the last, summed.
    latest_rank: int


@dataclass(frozen=True)
class Bandwidth:
    """The bandwidth of a collective's transfers whose sizes lie between two powers of two."""

    collective: str
    size: float
    count: int
    rate: float  # The median, in bytes per second.


@dataclass(frozen=True)
class Figures:
    timeline: Timeline
    duration: float
    operation_count: int
    ranks: list[RankFigures]  # Sorted by `behind`, largest first.
    stragglers: list[RankFigures]
    delays: list[Delay]
    bandwidths: list[Bandwidth]
    steps: list[steps.Step]


def measure(timeline: Timeline) -> Figures:
    operations = timeline.operations
    begin = float(operations["start"].min())
    end = max(float((operations["start"] + operations["length"]).max()), begin + 1)
    operations = operations[np.lexsort([operations[key] for key in ("start", "seq", "set")])]
    is_first = np.r_[True, (np.diff(operations["set"]) != 0) | (np.diff(operations["seq"]) != 0)]
    first = operations["start"][is_first][np.cumsum(is_first) - 1]

    # For each submission, the span from the first member's submission to this one.
    lags = operations.copy()
    lags["start"], lags["length"] = first, operations["start"] - first
    is_last = np.r_[is_first[1:], True]
    # A receive is often posted early on purpose, which does not make its sender late.
    is_pair = np.array([name.startswith(("send", "receive")) for name in timeline.names])
    has_peers = ~(is_first & is_last) & ~is_pair[lags["name"].astype(int)]
    lasts, lags = lags[has_peers & is_last], lags[has_peers]

    edges = np.linspace(begin, end, PERIODS + 1)
    tables = (lags, lasts, timeline.transfers, timeline.waits, timeline.blocks)
    present = np.unique(operations["rank"]).astype(int)
    ranks = [
        _measure_rank(rank, timeline.rank_titles.get(rank, f"rank {rank}"), edges, *own)
        for rank, *own in zip(
            present.tolist(), *(by_rank(table, present) for table in tables), strict=True
        )
    ]
    ranks.sort(key=lambda each: -each.behind)
    return Figures(
        timeline,
        end - begin,
        int(is_first.sum()),
        ranks,
        _stragglers(ranks, end - begin),
        _delays(lasts, timeline.names),
        _bandwidths(timeline.transfers),
        steps.measure(timeline),
    )


def _measure_rank(rank: int, title: str, edges: Numbers, *tables: Spans) -> RankFigures:
    lags, lasts, *spans = tables
    behind = covered(edges, lags)
    return RankFigures(
        rank,
        title,
        float(behind.sum()),
        (behind / max(edges[1] - edges[0], 1e-9)).tolist(),
        len(lasts) / max(len(lags), 1),
        TimeBreakdown(*break_down(edges[[0, -1]], *spans)[0].tolist()),
    )


def _stragglers(ranks: list[RankFigures], duration: float) -> list[RankFigures]:
    """Every rank is sometimes behind by chance, so compare with the one that is least behind."""
    most, least = ranks[0].behind, ranks[-1].behind
    if most < 2 * least or most - least < STRAGGLER_THRESHOLD * duration:
        return []
    return [each for each in ranks if each.behind > (most + least) / 2]


def _delays(lasts: Spans, names: list[str]) -> list[Delay]:
    spreads = np.bincount(lasts["name"].astype(int), lasts["length"])
    delays = []
    for index in np.argsort(-spreads, kind="stable")[:MAX_NAMES]:
        if spreads[index] > 0:
            own = lasts[lasts["name"] == index]
            latest = np.bincount(own["rank"].astype(int), own["length"]).argmax()
            delays.append(Delay(names[index], len(own), float(spreads[index]), int(latest)))
    return delays


def _bandwidths(transfers: Spans) -> list[Bandwidth]:
    transfers = transfers[(transfers["bytes"] >= 1) & (transfers["length"] >= 1e-3)]
    classes = transfers["collective"] * 64 + np.floor(np.log2(transfers["bytes"]))
    groups = (transfers[classes == each] for each in np.unique(classes))
    return [
        Bandwidth(
            COLLECTIVES[int(group["collective"][0])],
            float(np.median(group["bytes"])),
            len(group),
            float(np.median(group["bytes"] / group["length"])) * 1e6,
        )
        for group in groups
    ]
