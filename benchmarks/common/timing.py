"""Times several steps within one job. They take turns, so that a machine's drift affects all."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

import roundel.numpy as hvd

SECONDS_PER_TURN = 0.1
Step = Callable[[], object]
# By name, a step's seconds in each round.
Times = dict[str, list[float]]


def parse_rounds(description: str | None, default: int) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=default)
    return parser.parse_args().rounds


def seconds_of(step: Step, repeats: int) -> float:
    """The time of one step, on the slowest rank."""
    hvd.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    own = np.array((time.perf_counter() - start) / repeats)
    return float(hvd.allreduce(own, op=hvd.Max))


def take_turns(steps: dict[str, Step], rounds: int, min_repeats: int = 2) -> Times:
    repeats = {}
    for name, step in steps.items():
        seconds_of(step, 2)
        repeats[name] = max(min_repeats, round(SECONDS_PER_TURN / seconds_of(step, 2)))
    times: Times = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            times[name].append(seconds_of(step, repeats[name]))
    return times


def ratio(times: list[float], base: list[float]) -> float:
    """The median of each round's ratio."""
    return statistics.median(own / other for own, other in zip(times, base, strict=True))
