"""Times each collective's Python call.

usage: roundel run -np 2 python -m benchmarks.collectives.calls

The tensors are small, so the time is mostly overhead. Each call's baseline is the most similar
in-place call, plus one copy for each tensor that the call has to allocate.
"""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import roundel.numpy
import roundel.torch
from benchmarks.common import tables
from benchmarks.common.timing import Step, parse_rounds, take_turns

ELEMENTS, GROUP = 1024, 4


def calls(hvd: Any, x: Any, copy: Callable[[], Any]) -> dict[str, tuple[Step, Step]]:
    """By title, each call and its baseline."""
    group, wait = [copy() for _ in range(GROUP)], hvd.synchronize

    def baseline() -> object:
        return hvd.allreduce_(x), copy()

    return {
        "allreduce": (lambda: hvd.allreduce(x), baseline),
        "allreduce_async": (
            lambda: wait(hvd.allreduce_async(x)),
            lambda: (wait(hvd.allreduce_async_(x)), copy()),
        ),
        "grouped_allreduce": (
            lambda: hvd.grouped_allreduce(group),
            lambda: (hvd.grouped_allreduce_(group), [copy() for _ in group]),
        ),
        "broadcast": (lambda: hvd.broadcast(x, 0), lambda: (hvd.broadcast_(x, 0), copy())),
        "reduce": (lambda: hvd.reduce(x, 0), lambda: (hvd.reduce_(x, 0), copy())),
        "reducescatter": (lambda: hvd.reducescatter(x), baseline),
        "allgather": (lambda: hvd.allgather(x), baseline),
        "alltoall": (lambda: hvd.alltoall(x), baseline),
    }


def main() -> None:
    rounds = parse_rounds(__doc__, 11)
    torch.set_num_threads(1)
    roundel.torch.init()
    tensor, array = torch.zeros(ELEMENTS), np.zeros(ELEMENTS, np.float32)
    frameworks = calls(roundel.torch, tensor, tensor.clone), calls(roundel.numpy, array, array.copy)
    rows = []
    for title in frameworks[0]:
        row = [f"`{title}`"]
        for call, baseline in (framework[title] for framework in frameworks):
            times = take_turns({"call": call, "baseline": baseline}, rounds)
            row += [tables.duration(statistics.median(each)) for each in times.values()]
        rows.append(row)
    if roundel.torch.rank() == 0:
        print(tables.table(["Call", "PyTorch", "Baseline", "NumPy", "Baseline"], rows))


if __name__ == "__main__":
    main()
