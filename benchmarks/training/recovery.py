"""Times a job of 4 ranks from the SIGKILL of one to the next finished step.

usage: python -m benchmarks.training.recovery [--rounds N]

Both jobs train the demo's model and save after every step. Roundel commits to memory and goes on
with the survivors, and torchrun restarts every rank from a checkpoint file.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.common import tables

THIS_MODULE = "benchmarks.training.recovery"
RANKS = 4
STEPS_BETWEEN_KILLS = 30


class Step(NamedTuple):
    time: float
    # The generation, or the number of restarts.
    attempt: int
    size: int
    rank: int
    pid: int


def report(attempt: int, size: int, rank: int) -> None:
    os.write(1, f"step {time.monotonic()} {attempt} {size} {rank} {os.getpid()}\n".encode())


def build() -> tuple[Any, Any, Callable[[Any, Any], None]]:
    """Returns a model, its optimizer, and a step function that takes both."""
    import torch

    # A copy of the demo's model. Importing the demo would load scikit-learn, and slow restarts.
    nn = torch.nn
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    images, labels = torch.rand(16, 1, 8, 8), torch.randint(10, (16,))

    def step(model: Any, optimizer: Any) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return model, torch.optim.AdamW(model.parameters()), step


def train_with_roundel() -> None:
    import roundel.torch as hvd

    model, optimizer, step = build()
    hvd.init()
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> None:
        while True:
            step(model, optimizer)
            state.commit()
            report(hvd.elastic.generation() or 0, hvd.size(), hvd.rank())

    train(hvd.elastic.TorchState(model, optimizer))


def train_with_torchrun(checkpoint: Path) -> None:
    import torch
    import torch.distributed as dist

    model, optimizer, step = build()
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    # The agent's store outlives a restart, with the last attempt's addresses in it.
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=size
    )
    if checkpoint.exists():
        for part, saved in zip((model, optimizer), torch.load(checkpoint), strict=True):
            part.load_state_dict(saved)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    while True:
        step(parallel, optimizer)
        if rank == 0:
            torch.save((model.state_dict(), optimizer.state_dict()), f"{checkpoint}.new")
            os.replace(f"{checkpoint}.new", checkpoint)
        report(attempt, size, rank)


def steps_of(job: "subprocess.Popen[str]") -> Iterator[Step]:
    for line in job.stdout or ():
        if "step " in line:
            when, *numbers = line.partition("step ")[2].split()
            yield Step(float(when), *map(int, numbers))
    raise SystemExit(f"{job.args!r} ended; run it by itself to see why")


def measure(command: list[str], kills: int) -> tuple[list[float], list[float]]:
    """For each kill, the seconds to the next step, and to the next step of all 4 ranks."""
    any_ranks, all_ranks = [], []
    pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **pipes) as job:
        try:
            steps = steps_of(job)
            for kill in range(kills):
                victims = (s for s in steps if s.size == RANKS and s.rank == kill % RANKS)
                victim = [next(victims) for _ in range(STEPS_BETWEEN_KILLS)][-1]
                start = time.monotonic()
                os.kill(victim.pid, signal.SIGKILL)
                step = next(s for s in steps if s.attempt > victim.attempt)
                any_ranks.append(step.time - start)
                while step.size < RANKS:
                    step = next(steps)
                all_ranks.append(step.time - start)
        finally:
            job.terminate()
            job.communicate()
    return any_ranks, all_ranks


def spread(seconds: list[float]) -> str:
    return f"{median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3, help="kills, of each rank in turn")
    kills = max(1, parser.parse_args().rounds)
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ROUNDEL_DUMP_DIR"] = folder
        python = [sys.executable, "-m"]
        torchrun = f"--nproc-per-node {RANKS} --max-restarts {kills} --monitor-interval 0.1"
        commands = [
            [
                *(*python, "roundel", "run", "-np", str(RANKS), "--min-np", str(RANKS - 1)),
                *(*python, THIS_MODULE, "roundel"),
            ],
            [
                *(*python, "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"),
                *(*torchrun.split(), "--module", THIS_MODULE, "torchrun", f"{folder}/checkpoint"),
            ],
        ]
        own, peer = (measure(command, kills) for command in commands)
    labels = "The next step, by any ranks", f"The next step of all {RANKS} ranks"
    rows = [
        (label, spread(ours), spread(theirs), tables.lead(median(theirs) / median(ours)))
        for label, ours, theirs in zip(labels, own, peer, strict=True)
    ]
    print(tables.table(("From SIGKILL to", "Roundel", "torchrun", "Lead"), rows))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["roundel"]:
            train_with_roundel()
        case ["torchrun", path]:
            train_with_torchrun(Path(path))
        case _:
            main()
