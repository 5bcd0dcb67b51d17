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
from roundel_launcher.commands.tune.table import Case, Timing

CROSS_HOST_COLLECTIVES = ("cross_allreduce", "cross_broadcast")
SECONDS_PER_TIMING = 0.01
MAX_CALLS = 200


def main(rounds: int, max_bytes: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Spare the user a traceback from each rank.
    for name in ("tuning_file", "allreduce", *CROSS_HOST_COLLECTIVES):
        os.environ.pop(f"ROUNDEL_{name.upper()}", None)
    try:
        rd.init()
    except ValueError as error:
        sys.exit(str(error))
    cases = dict(_cases())
    rd.shutdown()
    os.environ["ROUNDEL_LOG_LEVEL"] = "error"  # The first init has logged the start-up report.

    planned = rounds * sum(
        len(case.sizes(name, max_bytes)) for case in cases for name in case.algorithms
    )
    for round_index in range(rounds):
        for case, members in cases.items():
            # Every other round reverses the order, so that a drift in speed favours no algorithm.
            for algorithm in list(case.algorithms)[:: -1 if round_index % 2 else 1]:
                for size, seconds in _measure(case, members, algorithm, max_bytes):
                    if rd.rank() == 0:
                        print(Timing(case, algorithm, size, seconds, planned).to_line(), flush=True)


def _cases() -> Iterator[tuple[Case, range]]:
    """Each case with the ranks that run it. Hosts with equally many ranks give the same case."""
    placements = rd.allgather_object((rd.local_rank(), rd.local_size()))
    hosts = [
        range(rank, rank + size) for rank, (local, size) in enumerate(placements) if local == 0
    ]
    if placements != [(local, len(host)) for host in hosts for local in range(len(host))]:
        sys.exit("roundel tune needs the ranks of each host to be numbered in a row")
    for host in hosts:
        if len(host) > 1:
            yield Case("allreduce", len(host), 1), host
    if len(hosts) > 1:
        for collective in CROSS_HOST_COLLECTIVES:
            yield Case(collective, rd.size(), len(hosts)), range(rd.size())


def _measure(
    case: Case, members: range, algorithm: str, max_bytes: int
) -> Iterator[tuple[int, float]]:
    """Start a runtime with the algorithm forced, and yield its time at each size."""
    variable = f"ROUNDEL_{case.collective.upper()}"
    os.environ[variable] = algorithm
    rd.init()
    is_world = len(members) == rd.size()
    group = rd.global_process_set if is_world else rd.add_process_set(list(members))
    for size in case.sizes(algorithm, max_bytes):
        seconds = 0.0
        if rd.rank() in members:
            seconds = _time(_call(case, size, group), group)
        yield size, _slowest(seconds, rd.global_process_set)
    rd.shutdown()
    del os.environ[variable]


def _call(case: Case, size: int, group: rd.ProcessSet) -> Callable[[], object]:
    data = np.full(size // 4, 0, np.float32)  # Unlike np.zeros, this touches every page.
    if case.collective == "cross_broadcast":
        return partial(rd.broadcast_, data, 0, process_set=group)
    return partial(rd.allreduce_, data, op=rd.Sum, process_set=group)


def _time(call: Callable[[], object], group: rd.ProcessSet) -> float:
    def once() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    call()  # Warm up buffers, connections and the negotiation cache.
    calls = min(MAX_CALLS, 1 + int(SECONDS_PER_TIMING / _slowest(once(), group)))
    return median(once() for _ in range(calls))


def _slowest(seconds: float, group: rd.ProcessSet) -> float:
    return float(rd.allreduce_(np.array([seconds]), op=rd.Max, process_set=group)[0])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
