"""What `roundel tune` measures, and how the timings become a tuning file."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple, dataclass
from itertools import accumulate
from statistics import median

from roundel import _core

HEADER = "roundel-tuning 1"
COLUMNS = "{:<16} {:<7} {:<7} {:<7} {}"
MARK = "roundel-tune-timing "
MIN_BYTES = 256


@dataclass(frozen=True)
class Case:
    """A collective on a number of ranks and hosts, for which the algorithms are compared."""

    collective: str
    ranks: int
    hosts: int

    @property
    def algorithms(self) -> dict[str, int]:
        """Each algorithm's largest message in bytes, in the order of the runtime's table."""
        rows = _core.algorithms(self.hosts)
        return {row.name: row.max_bytes for row in rows if row.collective == self.collective}

    def sizes(self, algorithm: str, max_bytes: int) -> list[int]:
        """The powers of two at which both this algorithm and some other one can run."""
        limits = self.algorithms
        largest = min(max_bytes, limits.pop(algorithm), max(limits.values(), default=0))
        return [MIN_BYTES << step for step in range((largest // MIN_BYTES).bit_length())]


@dataclass(frozen=True)
class Timing:
    """One measurement. It reaches the launcher's host as a line of rank 0's output."""

    case: Case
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
        return Timing(**fields | {"case": Case(**fields["case"])})


def choose(times: Iterable[Sequence[float]]) -> list[int]:
    """Given each size's times by algorithm, return the index of the algorithm for each size.

    The index never decreases with size, since the table lists algorithms for small messages first.
    So one noisy timing cannot make the choice flip back and forth. Among such choices, this is the
    one with the smallest product of times, which weighs a relative loss equally at every size.
    """
    # best[i] is the cheapest choice for the sizes so far that uses no algorithm after i.
    best: dict[int, tuple[float, list[int]]] = defaultdict(lambda: (0.0, []))
    for row in times:
        ending = [(best[i][0] + math.log(time), [*best[i][1], i]) for i, time in enumerate(row)]
        best = dict(enumerate(accumulate(ending, min)))
    return min(best.values())[1]


def tuning_file(timings: Sequence[Timing], origin: str) -> str:
    """The text of the file: the rules, followed by the measured times as comments."""
    rules, comments = [], []
    for case in dict.fromkeys(timing.case for timing in timings):
        medians = _medians(case, timings)
        rules += _rules(case, medians)
        comments += _timing_comments(case, medians)
    lines = [
        HEADER,
        f"# {origin}",
        "# The first rule that fits decides. Where none does, the built-in rules apply.",
        COLUMNS.format("# collective", "ranks", "hosts", "up to", "algorithm"),
        *rules,
        *comments,
    ]
    return "\n".join(lines) + "\n"


def size_text(size: int) -> str:
    for shift, unit in ((30, "G"), (20, "M"), (10, "K")):
        if size % (1 << shift) == 0:
            return f"{size >> shift}{unit}"
    return str(size)


def _medians(case: Case, timings: Sequence[Timing]) -> dict[int, list[float]]:
    """By size and algorithm. A size that is too large for an algorithm takes infinitely long."""
    samples = defaultdict(list)
    for timing in timings:
        if timing.case == case:
            samples[timing.size, timing.algorithm].append(timing.seconds)
    return {
        size: [median(samples.get((size, name), [math.inf])) for name in case.algorithms]
        for size, _ in sorted(samples)
    }


def _rules(case: Case, medians: dict[int, list[float]]) -> list[str]:
    names = list(case.algorithms)
    choices = zip(choose(medians.values()), medians, strict=True)
    up_to = {names[index]: size_text(size) for index, size in choices}
    # Any other algorithm might lose to a later one at sizes that were not measured.
    if names[-1] in up_to:
        up_to[names[-1]] = "any"
    return [COLUMNS.format(*astuple(case), size, name) for name, size in up_to.items()]


def _timing_comments(case: Case, medians: dict[int, list[float]]) -> list[str]:
    hosts = "one host" if case.hosts == 1 else f"{case.hosts} hosts"
    rows = {"size": list(case.algorithms)} | {
        size_text(size): [f"{time * 1e6:.1f}" if time < math.inf else "-" for time in times]
        for size, times in medians.items()
    }
    return [
        "",
        f"# {case.collective}, {case.ranks} ranks on {hosts}: median microseconds",
        *(f"# {size:>6}" + "".join(f" {cell:>12}" for cell in row) for size, row in rows.items()),
    ]
