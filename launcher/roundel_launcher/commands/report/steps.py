"""Computes how long each training step took, and where its time went."""

import statistics
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from roundel_launcher.commands.report.breakdown import TimeBreakdown, break_down, by_rank
from roundel_launcher.commands.report.timeline import Timeline


@dataclass(frozen=True)
class Step:
    number: int
    breakdown: TimeBreakdown  # The mean over the ranks.


def measure(timeline: Timeline) -> list[Step]:
    """The steps in their order."""
    if len(timeline.steps) == 0:
        return []
    ranks = np.unique(timeline.steps["rank"])
    numbers = np.unique(timeline.steps["step"])
    sums, counts = np.zeros((len(numbers), 5)), np.zeros(len(numbers))
    tables = timeline.steps, timeline.transfers, timeline.waits, timeline.blocks
    for steps, *spans in zip(*(by_rank(table, ranks) for table in tables), strict=True):
        # Every second interval is the gap between two steps.
        edges = np.column_stack([steps["start"], steps["start"] + steps["length"]]).ravel()
        places = np.searchsorted(numbers, steps["step"])
        np.add.at(sums, places, break_down(edges, *spans)[::2])
        np.add.at(counts, places, 1)
    # Ranks start and stop recording at different moments, and a mean over a few would mislead.
    is_whole = counts == counts.max()
    means = sums[is_whole] / counts.max()
    return [
        Step(int(number), TimeBreakdown(*parts))
        for number, parts in zip(numbers[is_whole].tolist(), means.tolist(), strict=True)
    ]


def mean_breakdown(steps: Sequence[Step]) -> TimeBreakdown:
    parts = zip(*(astuple(step.breakdown) for step in steps), strict=True)
    return TimeBreakdown(*map(statistics.fmean, parts))
