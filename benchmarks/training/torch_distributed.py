"""Times torch.distributed on Roundel and on Gloo, in turn within one job.

usage: roundel run -np 2 python -m benchmarks.training.torch_distributed
"""

import functools
import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

import roundel.torch as hvd
import roundel.torch.distributed  # noqa: F401
from benchmarks.common import tables
from benchmarks.common.models import training_step, transformer
from benchmarks.common.timing import Step, parse_rounds, ratio, take_turns
from benchmarks.training.default_group import torch_distributed


def all_reduce(size: int, group: object) -> Step:
    return functools.partial(dist.all_reduce, torch.zeros(size // 4), group=group)


def ddp_step(make_model: Callable[[], nn.Module], shape: tuple[int, ...], group: object) -> Step:
    model = nn.parallel.DistributedDataParallel(make_model(), process_group=group)
    return training_step(model, torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(shape))


def perceptron() -> nn.Module:
    return nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(1024, 1024), nn.ReLU())))


WORKLOADS: dict[str, Callable[[object], Step]] = {
    **{
        f"`all_reduce` of {tables.size(size)}": functools.partial(all_reduce, size)
        for size in (4 << 10, 1 << 20, 64 << 20)
    },
    "DDP's step, a perceptron of 8 M parameters": functools.partial(
        ddp_step, perceptron, (32, 1024)
    ),
    "DDP's step, a transformer of 0.8 M": functools.partial(
        ddp_step, lambda: transformer(128, 4), (4, 32, 128)
    ),
}


def main() -> None:
    rounds, rows = parse_rounds(__doc__, 15), []
    torch.set_num_threads(1)
    hvd.init()
    with torch_distributed("roundel"):
        groups = {"roundel": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
        for title, work in WORKLOADS.items():
            times = take_turns({name: work(group) for name, group in groups.items()}, rounds)
            medians = (tables.duration(statistics.median(each)) for each in times.values())
            rows.append([title, *medians, tables.lead(ratio(times["gloo"], times["roundel"]))])
    if hvd.rank() == 0:
        print(tables.table(["Work", "Roundel", "Gloo", "Lead"], rows))


if __name__ == "__main__":
    main()
