"""Times horovod.torch relative to roundel.torch.

usage: roundel run -np 2 python -m benchmarks.training.alias

The model has many small layers, so that any cost per parameter shows.
"""

import functools
from types import ModuleType

import horovod.torch
import torch
from torch import nn

import roundel.torch
from benchmarks.common import tables
from benchmarks.common.models import training_step
from benchmarks.common.timing import Step, parse_rounds, ratio, take_turns

LAYERS, WIDTH = 50, 64


def train(hvd: ModuleType) -> Step:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    options = {"sync": "step"} if hvd is roundel.torch else {}  # As the alias does.
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01), **options)
    return training_step(model, optimizer, torch.randn(32, WIDTH))


WORKLOADS = {
    "`allreduce` of 4 KiB": lambda hvd: functools.partial(hvd.allreduce, torch.zeros(1024)),
    "`allreduce_` of 4 KiB": lambda hvd: functools.partial(hvd.allreduce_, torch.zeros(1024)),
    "A training step": train,
}


def main() -> None:
    rounds, rows = parse_rounds(__doc__, 21), []
    torch.set_num_threads(1)
    roundel.torch.init()
    for title, work in WORKLOADS.items():
        times = take_turns({"direct": work(roundel.torch), "alias": work(horovod.torch)}, rounds)
        rows.append([title, f"{ratio(times['alias'], times['direct']):.3f}"])
    if roundel.torch.rank() == 0:
        print(tables.table(["Work", "Relative time"], rows))


if __name__ == "__main__":
    main()
