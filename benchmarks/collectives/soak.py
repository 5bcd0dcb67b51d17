"""Runs a long mix of operations, and prints each rank's memory as it goes.

usage: roundel run -np 3 python -m benchmarks.collectives.soak [OPERATIONS]
"""

import itertools
import os
import random
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

import roundel.numpy as rd

READINGS = 10


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def mismatched(data: np.ndarray) -> None:
    try:
        rd.allreduce(data, name="mismatched", prescale_factor=rd.rank() + 1)
    except rd.RoundelInternalError:
        return
    raise AssertionError("the ranks disagreed, but there was no error")


def in_a_temporary_set(data: np.ndarray) -> None:
    pair = rd.add_process_set([0, 1])
    if pair.included():
        rd.allreduce(data, process_set=pair)
    rd.remove_process_set(pair)


def main(count: int) -> None:
    rd.init()
    serial = itertools.count()
    weighted: list[tuple[int, Callable[[np.ndarray], object]]] = [
        (300, rd.allreduce),
        (100, lambda data: rd.allreduce(data, name=f"loss.{next(serial)}")),
        (100, lambda data: rd.synchronize(rd.allreduce_async(data))),
        (100, lambda data: rd.grouped_allreduce([data, data])),
        (100, rd.allgather),
        (100, lambda data: rd.broadcast(data, 0)),
        (50, rd.alltoall),
        (50, rd.reducescatter),
        (50, lambda _: rd.barrier()),
        (20, lambda _: rd.join()),
        (20, mismatched),
        (1, in_a_temporary_set),
    ]
    weights, operations = zip(*weighted, strict=True)
    inputs = [np.ones(rd.size() * rows, np.float32) for rows in (1, 10, 1000, 5000)]
    generator = random.Random(0)
    for reading in range(1, READINGS + 1):
        for operation in generator.choices(operations, weights, k=count // READINGS):
            operation(generator.choice(inputs))
        print(f"{reading * count // READINGS} operations: {resident_mib():.1f} MiB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
