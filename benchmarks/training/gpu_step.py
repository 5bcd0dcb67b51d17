"""One rank of a job that times a transformer's step on GPUs, under Roundel and DDP in turn."""

import statistics

import torch
from torch import nn

import roundel.torch as hvd
from benchmarks.common import tables
from benchmarks.common.models import transformer
from benchmarks.common.timing import Step, parse_rounds, take_turns
from benchmarks.training.default_group import torch_distributed

WIDTH = 1024


def make_step(library: str) -> Step:
    model = transformer(WIDTH, 16).cuda()
    optimizer: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    if library == "Roundel":
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    elif library == "DDP":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    tokens = torch.randn(64, 512, WIDTH, device="cuda")

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens).square().mean()
        loss.backward()
        optimizer.step()

    return step


def main() -> None:
    rounds = parse_rounds(__doc__, 7)
    hvd.init()
    torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
    with torch_distributed("nccl"):
        steps = {library: make_step(library) for library in ("No communication", "Roundel", "DDP")}
        times = take_turns(steps, rounds, min_repeats=8)
    if hvd.rank() == 0:
        rows = (
            [name, *(tables.duration(pick(own)) for pick in (statistics.median, min, max))]
            for name, own in times.items()
        )
        print(tables.table(["Step", "Median", "Minimum", "Maximum"], rows))


if __name__ == "__main__":
    main()
