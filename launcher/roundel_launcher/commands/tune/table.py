"""What `roundel tune` measures, and how timings become a tuning file."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import median

HEADER = "roundel-tuning 1"
COLUMNS = "{:<16} {:<7} {:<7} {:<7} {}"
# Each collective's algorithm for small messages, and its algorithm for large ones.
ALGORITHMS = {
    "allreduce": ("one_shot", "two_shot"),
    "cross_allreduce": ("doubling", "direct"),
    "cross_broadcast": ("tree", "chain"),
}
MOST_DIRECT_HOSTS = 16  # As in the selector. With more, halving takes the place of direct.
MARK = "roundel-tune-timing "


@dataclass(frozen=True)
class Contest:
    """A collective on a layout. Its two algorithms are timed at each size."""

    collective: str
    ranks: int
    hosts: int

    @property
    def algorithms(self) -> tuple[str, str]:
        small, large = ALGORITHMS[self.collective]
        return small, "halving" if large == "direct" and self.hosts > MOST_DIRECT_HOSTS else large


@dataclass(frozen=True)
class Timing:
    """One measurement. It reaches the launcher's host as a line of rank 0's output."""

    contest: Contest
    algorithm: str
    size: int
    seconds: float
    planned: int  # How many timings the whole run takes.

    def to_line(self) -> str:
        return MARK + json.dumps(asdict(self))

    @staticmethod
    def from_line(line: str) -> "Timing | None":
        if MARK not in line:
            return None
        fields = json.loads(line.partition(MARK)[2])
        return Timing(**fields | {"contest": Contest(**fields["contest"])})


def crossover(times: Sequence[Sequence[float]]) -> int:
    """How many sizes, from the smallest up, go to the first of two algorithms.

    There is one threshold, where the least is lost over all sizes in relative terms, so a stray
    timing cannot make the choice flip back and forth.
    """
    gains = [math.log(second / first) for first, second in times]
    return max(range(len(gains) + 1), key=lambda count: sum(gains[:count]))


def tuning_file(timings: Sequence[Timing], origin: str) -> str:
    """The rules, and below them the timings that they rest on."""
    rules, evidence = [], []
    for contest in dict.fromkeys(timing.contest for timing in timings):
        medians = _medians([timing for timing in timings if timing.contest == contest])
        rules += _rules(contest, medians)
        evidence += _evidence(contest, medians)
    lines = [
        HEADER,
        f"# {origin}",
        "# The first rule that fits decides. Where none does, the built-in rules apply.",
        COLUMNS.format("# collective", "ranks", "hosts", "up to", "algorithm"),
        *rules,
        *evidence,
    ]
    return "\n".join(lines) + "\n"


def size_text(size: int) -> str:
    for shift, unit in ((30, "G"), (20, "M"), (10, "K")):
        if size % (1 << shift) == 0:
            return f"{size >> shift}{unit}"
    return str(size)


def _medians(timings: Sequence[Timing]) -> dict[int, list[float]]:
    return {
        size: [
            median(t.seconds for t in timings if (t.size, t.algorithm) == (size, algorithm))
            for algorithm in timings[0].contest.algorithms
        ]
        for size in sorted({timing.size for timing in timings})
    }


def _rules(contest: Contest, medians: dict[int, list[float]]) -> list[str]:
    small, large = contest.algorithms
    sizes, count = list(medians), crossover(list(medians.values()))
    choices = [(size_text(sizes[count - 1]), small)] if count > 0 else []
    # If the first algorithm won to the end, nothing is known of larger sizes.
    if count < len(sizes):
        choices.append(("any", large))
    layout = contest.collective, contest.ranks, contest.hosts
    return [COLUMNS.format(*layout, *choice) for choice in choices]


def _evidence(contest: Contest, medians: dict[int, list[float]]) -> list[str]:
    hosts = "one host" if contest.hosts == 1 else f"{contest.hosts} hosts"
    return [
        "",
        f"# {contest.collective}, {contest.ranks} ranks on {hosts}: median microseconds",
        "# {:>6} {:>12} {:>12}".format("size", *contest.algorithms),
        *(
            f"# {size_text(size):>6} {first * 1e6:12.1f} {second * 1e6:12.1f}"
            for size, (first, second) in medians.items()
        ),
    ]
