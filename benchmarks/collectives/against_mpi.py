"""Times a collective on Roundel and on the installed MPI. Other flags go to roundel-bench."""

import argparse
import statistics
from collections.abc import Sequence

from benchmarks.collectives.roundel_bench import BENCH, Row, compare, table
from benchmarks.common import tables

SMALL = 4096


def summary(rows_by_title: dict[str, Sequence[Row]]) -> str:
    header = (
        "Collective",
        "Mean lead from 4 KiB",
        "Lowest lead from 4 KiB",
        "Worst gap below 4 KiB",
    )
    return tables.table(header, ([title, *_cells(rows)] for title, rows in rows_by_title.items()))


def _cells(rows: Sequence[Row]) -> list[str]:
    gaps = [row.ours - row.theirs for row in rows if row.size < SMALL]
    gap = f"{max(gaps) * 1e6:+.2f} µs" if gaps else ""
    if not (large := [row for row in rows if row.size >= SMALL]):
        return ["", "", gap]
    mean = statistics.geometric_mean(row.lead for row in large)
    worst = min(large, key=lambda row: row.lead)
    return [tables.lead(mean), f"{tables.lead(worst.lead)} at {tables.size(worst.size)}", gap]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--collective", default="allreduce")
    options, flags = parser.parse_known_args()
    command = [*BENCH, "--collective", options.collective, *flags]
    rows = compare(options.ranks, command, "mpi", options.rounds)
    print(table(rows, "MPI"), summary({options.collective: rows}), sep="\n\n")


if __name__ == "__main__":
    main()
