"""Runs roundel-bench and a baseline in turn, and compares their medians."""

import statistics
import sys
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.common import tables
from benchmarks.common.jobs import json_in, launch

BENCH = [sys.executable, "-m", "roundel_launcher.bench"]


class Row(NamedTuple):
    size: int
    placement: str
    # In seconds.
    ours: float
    theirs: float

    @property
    def lead(self) -> float:
        return self.theirs / self.ours


def _measure(ranks: int, command: Sequence[str]) -> dict[tuple[int, str], float]:
    rows = json_in(launch(ranks, [*command, "--json"]))["rows"]
    return {
        (row["size"], placement.replace("_", " ")): row[placement]["time_us"] / 1e6
        for row in rows
        for placement in ("out_of_place", "in_place")
        if row[placement]
    }


def compare(ranks: int, command: Sequence[str], baseline: str, rounds: int) -> list[Row]:
    runs = [
        (_measure(ranks, command), _measure(ranks, [*command, "--baseline", baseline]))
        for _ in range(rounds)
    ]
    return [
        Row(*key, *(statistics.median(run[side][key] for run in runs) for side in (0, 1)))
        for key in runs[0][0]
    ]


def table(rows: Sequence[Row], baseline: str) -> str:
    cells = (
        [
            f"{tables.size(row.size)}, {row.placement}",
            *map(tables.duration, (row.ours, row.theirs)),
            tables.lead(row.lead),
        ]
        for row in rows
    )
    return tables.table(["Size", "Roundel", baseline, "Lead"], cells)
