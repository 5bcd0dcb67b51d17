"""Times horovod.torch beside roundel.torch: `roundel run -np 2 python benchmarks/alias.py`.

The model is many small layers, which makes the most of any cost for each parameter.
"""

import statistics
import time

import horovod.torch
import torch
from torch import nn

import roundel.torch

ROUNDS, LAYERS, WIDTH = 21, 50, 64


def training_step(hvd, **options):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01), **options)
    batch = torch.randn(32, WIDTH)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def allreduce(hvd):
    tensor = torch.zeros(1024)
    return lambda: hvd.allreduce_(tensor)


def microseconds(work, repeats):
    roundel.torch.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats * 1e6


def main():
    torch.set_num_threads(1)
    roundel.torch.init()
    cases = {
        "allreduce of 4 KiB": (2000, allreduce(roundel.torch), allreduce(horovod.torch)),
        "training step": (
            10,
            training_step(roundel.torch, sync="step"),
            training_step(horovod.torch),
        ),
    }
    for name, (repeats, *works) in cases.items():
        rounds = [[microseconds(work, repeats) for work in works] for _ in range(ROUNDS)]
        direct, alias = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(second / first for first, second in rounds)
        if roundel.torch.rank() == 0:
            print(f"{name:20} roundel {direct:9.1f} us  alias {alias:9.1f} us  ratio {ratio:.3f}")


if __name__ == "__main__":
    main()
