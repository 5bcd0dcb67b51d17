"""Times a step with ten times the tensors, and with ten times the bytes.

roundel run -np 2 python benchmarks/growth.py
"""

import statistics
import time

import numpy as np

import roundel.numpy as hvd

# Each case's count and size in bytes of the tensors, before and after. Both sizes of the last are
# beyond the caches, or their speed would be taken for a cost that grows.
CASES = {
    "ten times the tensors": ((1_000, 64), (10_000, 64)),
    "ten times the bytes": ((10, 6 << 20), (10, 60 << 20)),
}
TURNS = 5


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
    hvd.init()
    for case, shapes in CASES.items():
        less, more = (make_tensors(*shape) for shape in shapes)
        # In turn, so that a drift of the machine meets both alike.
        turns = [(median_seconds(less, 9), median_seconds(more, 3)) for _ in range(TURNS)]
        before, after = (statistics.median(times) * 1e3 for times in zip(*turns, strict=True))
        if hvd.rank() == 0:
            print(f"{case:22}{before:9.2f} ms{after:9.2f} ms{after / before:7.1f}x")


if __name__ == "__main__":
    main()
