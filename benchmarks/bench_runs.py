"""Runs roundel-bench and a baseline in turn, and compares their medians."""

import json
import statistics
import subprocess
import sys
from collections.abc import Sequence

BENCH = [sys.executable, "-m", "roundel_launcher.bench"]
Times = dict[tuple[int, str], float]


def launch(ranks: int, command: Sequence[str]) -> str:
    run = [sys.executable, "-m", "roundel", "run", "-np", str(ranks), *command]
    return subprocess.run(run, stdout=subprocess.PIPE, text=True, check=True, timeout=900).stdout


def measure(ranks: int, command: Sequence[str]) -> Times:
    """Microseconds by size and placement."""
    output = launch(ranks, [*command, "--json"])
    rows = json.loads(output[output.index("{") : output.rindex("}") + 1])["rows"]
    places = ("out_of_place", "in_place")
    return {(r["size"], place): r[place]["time_us"] for r in rows for place in places if r[place]}


def compare(
    ranks: int, command: Sequence[str], baseline: str, rounds: int
) -> list[tuple[int, float, float]]:
    """Print a table, and return each row's size, Roundel's time and the baseline's."""
    runs = [
        (measure(ranks, command), measure(ranks, [*command, "--baseline", baseline]))
        for _ in range(rounds)
    ]
    print(f"{'bytes':>12} {'':12}{'roundel us':>12}{baseline + ' us':>12}{'ratio':>8}")
    rows = []
    for size, place in runs[0][0]:
        ours, theirs = (
            statistics.median(run[side][size, place] for run in runs) for side in (0, 1)
        )
        print(f"{size:12} {place:12}{ours:12.2f}{theirs:12.2f}{theirs / ours:8.2f}", flush=True)
        rows.append((size, ours, theirs))
    return rows
