"""Times torch.distributed on Roundel and on Gloo, in turn within one job.

usage: roundel run -np 2 python benchmarks/torch_distributed.py
"""

import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

import roundel.torch as hvd
import roundel.torch.distributed  # noqa: F401

ROUNDS = 15
SECONDS_PER_TURN = 0.1
SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
Step = Callable[[], object]


def seconds_of(step: Step, repeats: int) -> float:
    """For one step, on the slowest rank."""
    hvd.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    own = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
    return float(hvd.allreduce(own, op=hvd.Max))


def compare(title: str, steps: dict[str, Step]) -> None:
    """Print each one's median, and how many times as long the second takes."""
    repeats = {}
    for name, step in steps.items():
        seconds_of(step, 3)
        repeats[name] = max(2, round(SECONDS_PER_TURN / seconds_of(step, 3)))
    rounds = [[seconds_of(steps[name], repeats[name]) for name in steps] for _ in range(ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    if hvd.rank() == 0:
        cells = (f"{name:>14} {1e6 * t:10.1f} µs" for name, t in zip(steps, medians, strict=True))
        print(f"{title:26}{''.join(cells)}{medians[1] / medians[0]:8.2f}x")


def ddp_step(make_model: Callable[[], nn.Module], batch: torch.Tensor, group: object) -> Step:
    model = nn.parallel.DistributedDataParallel(make_model(), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def perceptron() -> nn.Module:
    return nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(1024, 1024), nn.ReLU())))


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)


def compare_backends() -> None:
    groups = {"roundel": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    for label, size in SIZES.items():
        reduce = functools.partial(dist.all_reduce, torch.zeros(size // 4))
        steps = {name: functools.partial(reduce, group=group) for name, group in groups.items()}
        compare(f"all_reduce, {label}", steps)
    models = {perceptron: torch.randn(32, 1024), transformer: torch.randn(4, 32, 128)}
    for make_model, batch in models.items():
        steps = {name: ddp_step(make_model, batch, group) for name, group in groups.items()}
        compare(f"DDP step, {make_model.__name__}", steps)


def main() -> None:
    hvd.init()
    if hvd.local_size() == hvd.size():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{hvd.broadcast_object(folder)}/store"
        dist.init_process_group("roundel", store, world_size=hvd.size(), rank=hvd.rank())
        compare_backends()
        dist.destroy_process_group()
        hvd.barrier()


if __name__ == "__main__":
    main()
