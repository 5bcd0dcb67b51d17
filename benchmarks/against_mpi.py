"""Times Roundel beside the MPI library's own collective. Other flags go to roundel-bench."""

import argparse
import statistics

from bench_runs import BENCH, compare

SMALL = 4096


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, prog="./dev bench", allow_abbrev=False)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options, flags = parser.parse_known_args()
    rows = compare(options.ranks, [*BENCH, *flags], "mpi", options.rounds)
    if ratios := [theirs / ours for size, ours, theirs in rows if size >= SMALL]:
        mean = statistics.geometric_mean(ratios)
        print(f"From 4 KiB: geometric mean {mean:.2f}x, lowest {min(ratios):.2f}x")
    if gaps := [ours - theirs for size, ours, theirs in rows if size < SMALL]:
        print(f"Below 4 KiB: at worst {max(gaps):+.2f} us")


if __name__ == "__main__":
    main()
