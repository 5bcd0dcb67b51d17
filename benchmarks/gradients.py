"""Times the allreduce of ResNet-50's gradients: plain, checked for NaNs and Infs, and by Adasum.

roundel run -np 2 python benchmarks/gradients.py
"""

import math
import os
import statistics
import time

import numpy as np

import roundel.numpy as hvd

# The name of each case, its ROUNDEL_CHECK_FINITE and its op.
CASES = [
    ("plain", "off", hvd.Average),
    ("checked", "raise", hvd.Average),
    ("Adasum", "off", hvd.Adasum),
]


def resnet50_shapes() -> list[tuple[int, ...]]:
    convolutions = [(64, 3, 7, 7)]
    inputs = 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        convolutions.append((4 * width, inputs, 1, 1))  # On the first block's shortcut.
        for _ in range(blocks):
            convolutions += [(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            inputs = 4 * width
    with_norms = [shape for each in convolutions for shape in (each, each[:1], each[:1])]
    return [*with_norms, (1000, 2048), (1000,)]


def milliseconds(gradients: list[np.ndarray], op: int) -> float:
    hvd.barrier()
    start = time.perf_counter()
    handles = [hvd.allreduce_async_(each, name=str(i), op=op) for i, each in enumerate(gradients)]
    for handle in handles:
        hvd.synchronize(handle)
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    shapes = resnet50_shapes()
    gradients = [np.ones(shape, np.float32) for shape in shapes]
    times: dict[str, list[float]] = {name: [] for name, _, _ in CASES}
    for _ in range(5):  # In turn, so that a drift of the machine meets all alike.
        for name, check, op in CASES:
            os.environ["ROUNDEL_CHECK_FINITE"] = check
            hvd.init()
            times[name] += [milliseconds(gradients, op) for _ in range(12)][2:]
            rank = hvd.rank()
            hvd.shutdown()
    if rank == 0:
        print(f"{len(shapes)} tensors, {sum(map(math.prod, shapes)):,} floats")
        for name, taken in times.items():
            ratio = statistics.median(taken) / statistics.median(times["plain"])
            print(f"{name:8}{statistics.median(taken):8.1f} ms  {ratio:5.2f}x")


if __name__ == "__main__":
    main()
