"""One rank of a job that times a transformer's step on GPUs, under Roundel and DDP in turn."""

import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

import roundel.torch as hvd

WIDTH = 1024
Step = Callable[[], None]


def make_step(library: str) -> Step:
    layer = nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, dropout=0.0, batch_first=True)
    model: nn.Module = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).cuda()
    optimizer: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    if library == "roundel":
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    elif library == "ddp":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    tokens = torch.randn(64, 512, WIDTH, device="cuda")

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens).square().mean()
        loss.backward()
        optimizer.step()

    return step


def milliseconds(step: Step, repeats: int = 8) -> float:
    torch.cuda.synchronize()
    hvd.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats * 1e3


def main() -> None:
    hvd.init()
    torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{hvd.broadcast_object(folder)}/store"
        dist.init_process_group("nccl", store, world_size=hvd.size(), rank=hvd.rank())
        steps = {library: make_step(library) for library in ("no communication", "roundel", "ddp")}
        rounds = [{name: milliseconds(step) for name, step in steps.items()} for _ in range(8)][1:]
        dist.destroy_process_group()
        hvd.barrier()
    if hvd.rank() == 0:
        for name in steps:
            times = [times[name] for times in rounds]
            spread = f"{min(times):.1f} to {max(times):.1f}"
            print(f"{name:18}{statistics.median(times):8.1f} ms  ({spread})")


if __name__ == "__main__":
    main()
