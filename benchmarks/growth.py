"""Times a step with ten times the tensors, and with ten times the bytes.

roundel run -np 2 python benchmarks/growth.py
"""

import statistics
import time

import numpy as np
import tables
from turns import parse_rounds

import roundel.numpy as hvd

# Each case's count and size in bytes of the tensors, before and after. Both sizes of the last are
# beyond the caches, or their speed would be taken for a cost that grows.
CASES = {
    "1,000 and 10,000 tensors of 64 B": ((1_000, 64), (10_000, 64)),
    "Ten tensors of 6 and of 60 MiB": ((10, 6 << 20), (10, 60 << 20)),
}


def make_tensors(count: int, size: int) -> dict[str, np.ndarray]:
    return {f"{count}.{size}.{i}": np.full(size // 4, 0, np.float32) for i in range(count)}


def median_seconds(tensors: dict[str, np.ndarray], steps: int) -> float:
    times = []
    for _ in range(1 + steps):  # The first warms up.
        hvd.barrier()
        start = time.perf_counter()
        handles = [hvd.allreduce_async_(tensor, name=name) for name, tensor in tensors.items()]
        for handle in handles:
            hvd.synchronize(handle)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main() -> None:
    rounds, rows = parse_rounds(__doc__, 5), []
    hvd.init()
    for case, shapes in CASES.items():
        less, more = (make_tensors(*shape) for shape in shapes)
        # In turn, so that a drift of the machine meets both alike.
        turns = [(median_seconds(less, 9), median_seconds(more, 3)) for _ in range(rounds)]
        before, after = (statistics.median(times) for times in zip(*turns, strict=True))
        rows.append([case, *map(tables.duration, (before, after)), f"{after / before:.1f}"])
    if hvd.rank() == 0:
        print(tables.table(["Work", "Less", "Ten times more", "Ratio"], rows))


if __name__ == "__main__":
    main()
