"""Times horovod.torch beside roundel.torch: `roundel run -np 2 python benchmarks/alias.py`.

The model is many small layers, which makes the most of any cost for each parameter.
"""

import functools
import statistics
from types import ModuleType

import horovod.torch
import tables
import torch
from models import training_step
from torch import nn
from turns import Step, parse_rounds, ratio, take_turns

import roundel.torch

LAYERS, WIDTH = 50, 64


def train(hvd: ModuleType) -> Step:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    options = {"sync": "step"} if hvd is roundel.torch else {}  # As the alias does.
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01), **options)
    return training_step(model, optimizer, torch.randn(32, WIDTH))


WORKS = {
    "`allreduce` of 4 KiB": lambda hvd: functools.partial(hvd.allreduce, torch.zeros(1024)),
    "`allreduce_` of 4 KiB": lambda hvd: functools.partial(hvd.allreduce_, torch.zeros(1024)),
    "A training step": train,
}


def main() -> None:
    rounds, rows = parse_rounds(__doc__, 21), []
    torch.set_num_threads(1)
    roundel.torch.init()
    for title, work in WORKS.items():
        times = take_turns({"direct": work(roundel.torch), "alias": work(horovod.torch)}, rounds)
        medians = (tables.duration(statistics.median(each)) for each in times.values())
        rows.append([title, *medians, f"{ratio(times['alias'], times['direct']):.3f}"])
    if roundel.torch.rank() == 0:
        print(tables.table(["Work", "`roundel.torch`", "`horovod.torch`", "Ratio"], rows))


if __name__ == "__main__":
    main()
