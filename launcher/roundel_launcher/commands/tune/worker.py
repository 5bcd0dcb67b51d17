"""The program that `roundel tune` runs on every rank. Its arguments are ROUNDS and MAX_BYTES."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import numpy as np

import roundel.numpy as rd
from roundel._in_place import allreduce_, broadcast_
from roundel_launcher.commands.tune.table import ALGORITHMS, Contest, Timing

SMALLEST = 256
LONGEST_DOUBLING = 4 << 20  # Above it, the selector ignores the choice.
SECONDS_PER_TIMING = 0.01
MOST_CALLS = 200


def main(rounds: int, max_bytes: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Spare the user a traceback from each rank.
    for name in ("TUNING_FILE", *ALGORITHMS):
        os.environ.pop(f"ROUNDEL_{name.upper()}", None)
    try:
        rd.init()
    except ValueError as error:
        sys.exit(str(error))
    contests = dict(_contests())
    rd.shutdown()
    os.environ["ROUNDEL_LOG_LEVEL"] = "error"  # The first start has said it all.

    planned = 2 * rounds * sum(len(_sizes(contest, max_bytes)) for contest in contests)
    for turn in range(rounds):
        for contest, members in contests.items():
            # The algorithms take turns to go first, so that a drift in speed favours neither.
            for algorithm in contest.algorithms[:: -1 if turn % 2 else 1]:
                for size, seconds in _measure(contest, members, algorithm, max_bytes):
                    if rd.rank() == 0:
                        print(Timing(contest, algorithm, size, seconds, planned).to_line())
                        sys.stdout.flush()


def _contests() -> Iterator[tuple[Contest, range]]:
    """Each with the ranks that take part. Hosts with equally many ranks count as one layout."""
    places = rd.allgather_object((rd.local_rank(), rd.local_size()))
    hosts = [range(rank, rank + size) for rank, (local, size) in enumerate(places) if local == 0]
    if places != [(local, len(host)) for host in hosts for local in range(len(host))]:
        sys.exit("roundel tune needs the ranks of each host to be numbered in a row")
    for host in hosts:
        if len(host) > 1:
            yield Contest("allreduce", len(host), 1), host
    if len(hosts) > 1:
        for collective in ("cross_allreduce", "cross_broadcast"):
            yield Contest(collective, rd.size(), len(hosts)), range(rd.size())


def _sizes(contest: Contest, max_bytes: int) -> list[int]:
    if contest.collective == "cross_allreduce":
        max_bytes = min(max_bytes, LONGEST_DOUBLING)
    return [SMALLEST << step for step in range((max_bytes // SMALLEST).bit_length())]


def _measure(
    contest: Contest, members: range, algorithm: str, max_bytes: int
) -> Iterator[tuple[int, float]]:
    """Start a job in which the algorithm is forced, and give its time at each size."""
    variable = f"ROUNDEL_{contest.collective.upper()}"
    os.environ[variable] = algorithm
    rd.init()
    is_world = len(members) == rd.size()
    group = rd.global_process_set if is_world else rd.add_process_set(list(members))
    for size in _sizes(contest, max_bytes):
        seconds = 0.0
        if rd.rank() in members:
            seconds = _time(_call(contest, size, group), group)
        yield size, _slowest(seconds, rd.global_process_set)
    rd.shutdown()
    del os.environ[variable]


def _call(contest: Contest, size: int, group: rd.ProcessSet) -> Callable[[], object]:
    data = np.full(size // 4, 0, np.float32)  # Its sums stay finite, and its pages exist.
    if contest.collective == "cross_broadcast":
        return partial(broadcast_, data, 0, process_set=group)
    return partial(allreduce_, data, op=rd.Sum, process_set=group)


def _time(call: Callable[[], object], group: rd.ProcessSet) -> float:
    def once() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    call()  # Buffers, connections and the cache are cold.
    calls = min(MOST_CALLS, 1 + int(SECONDS_PER_TIMING / _slowest(once(), group)))
    return median(once() for _ in range(calls))


def _slowest(seconds: float, group: rd.ProcessSet) -> float:
    return float(allreduce_(np.array([seconds]), op=rd.Max, process_set=group)[0])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
