"""Times a step with ten times the tensors, and with ten times the bytes.

usage: roundel run -np 2 python -m benchmarks.collectives.growth
"""

import statistics

import numpy as np

import roundel.numpy as hvd
from benchmarks.common import tables
from benchmarks.common.timing import Step, parse_rounds, ratio, take_turns

# The number and bytes of the tensors, in the smaller and the larger step. Both steps of the last
# case exceed the CPU's caches, or cache hits in the smaller one would inflate the ratio.
CASES = {
    "1,000 and 10,000 tensors of 64 B": ((1_000, 64), (10_000, 64)),
    "Ten tensors of 6 and of 60 MiB": ((10, 6 << 20), (10, 60 << 20)),
}


def make_step(count: int, size: int) -> Step:
    tensors = {f"{count}.{size}.{i}": np.full(size // 4, 0, np.float32) for i in range(count)}

    def step() -> None:
        handles = [hvd.allreduce_async_(tensor, name=name) for name, tensor in tensors.items()]
        for handle in handles:
            hvd.synchronize(handle)

    return step


def main() -> None:
    rounds, rows = parse_rounds(__doc__, 5), []
    hvd.init()
    for case, (less, more) in CASES.items():
        times = take_turns({"less": make_step(*less), "more": make_step(*more)}, rounds)
        medians = (tables.duration(statistics.median(each)) for each in times.values())
        rows.append([case, *medians, f"{ratio(times['more'], times['less']):.1f}"])
    if hvd.rank() == 0:
        print(tables.table(["Work", "Smaller", "Larger", "Ratio"], rows))


if __name__ == "__main__":
    main()
