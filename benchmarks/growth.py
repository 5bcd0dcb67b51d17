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
    "ten times the bytes": ((10, 10 << 20), (10, 100 << 20)),
}
TURNS = 5


def median_seconds(count: int, size: int, steps: int) -> float:
    tensors = {f"{size}.{i}": np.full(size // 4, 0, np.float32) for i in range(count)}
    times = []
    for _ in range(1 + steps):  # The first teaches the cache.
        hvd.barrier()
        start = time.perf_counter()
        handles = [hvd.allreduce_async_(tensor, name=name) for name, tensor in tensors.items()]
        for handle in handles:
            hvd.synchronize(handle)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main() -> None:
    hvd.init()
    for case, (less, more) in CASES.items():
        # In turn, so that a drift of the machine meets both alike.
        turns = [(median_seconds(*less, 9), median_seconds(*more, 3)) for _ in range(TURNS)]
        before, after = (statistics.median(times) * 1e3 for times in zip(*turns, strict=True))
        if hvd.rank() == 0:
            print(f"{case:22}{before:9.2f} ms{after:9.2f} ms{after / before:7.1f}x")


if __name__ == "__main__":
    main()
