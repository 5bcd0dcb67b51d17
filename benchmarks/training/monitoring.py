"""Times a transformer's training step while it is watched, relative to while it is not.

usage: roundel run -np 2 python -m benchmarks.training.monitoring

The watchers are real processes, which are suspended outside their turns. A slowdown below the
machine's noise cannot be timed, so the table also has the CPU time that watching takes.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil
import torch

import roundel.torch as hvd
from benchmarks.common import tables
from benchmarks.common.models import training_step, transformer
from benchmarks.common.timing import parse_rounds, ratio, seconds_of

# `roundel top` updates this often by default. Prometheus usually scrapes far less often.
SECONDS_PER_TURN = 2
SCRAPER = f"""
import sys, time, urllib.request
while True:
    urllib.request.build_opener(urllib.request.ProxyHandler({{}})).open(sys.argv[1]).read()
    time.sleep({SECONDS_PER_TURN})
"""
Turn = Callable[[], contextlib.AbstractContextManager[object]]


@contextlib.contextmanager
def started_watchers() -> Iterator[list[psutil.Popen]]:
    """`roundel top`, `roundel metrics` and a scraper, all suspended. Only rank 0 has them."""
    if hvd.rank() != 0:
        yield []
        return
    roundel, job = [sys.executable, "-m", "roundel"], os.environ["ROUNDEL_JOB"]
    as_terminal = os.environ | {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1"}
    top = psutil.Popen([*roundel, "top", job], env=as_terminal, stdout=subprocess.DEVNULL)
    exporter = psutil.Popen([*roundel, "metrics", "--port=0", job], stderr=subprocess.PIPE)
    url = exporter.stderr.readline().split()[-1]
    watchers = [top, exporter, psutil.Popen([sys.executable, "-c", SCRAPER, url])]
    try:
        time.sleep(SECONDS_PER_TURN)
        for watcher in watchers:
            watcher.suspend()
        yield watchers
        assert all(watcher.poll() is None for watcher in watchers), "a watcher has ended"
    finally:
        for watcher in watchers:
            watcher.kill()


@contextlib.contextmanager
def watching(watchers: list[psutil.Popen]) -> Iterator[None]:
    for watcher in watchers:
        watcher.resume()
    yield
    for watcher in watchers:
        watcher.suspend()


@contextlib.contextmanager
def recording() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        hvd.start_timeline(Path(folder, "timeline.json"))
        yield
        hvd.stop_timeline()


def monitoring_cpu_seconds(watchers: list[psutil.Popen]) -> float:
    """The CPU time of the watchers, and of the threads that answer them on all ranks."""
    own = sum(sum(watcher.cpu_times()[:2]) for watcher in watchers)
    for thread in Path("/proc/self/task").iterdir():
        if (thread / "comm").read_text().strip() == "roundel-reactor":
            own += int((thread / "schedstat").read_text().split()[0]) / 1e9
    return float(hvd.allreduce(torch.tensor(np.float64(own)), op=hvd.Sum))


def main() -> None:
    rounds = parse_rounds(__doc__, 15)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    hvd.init()
    model = transformer()
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01))
    step = training_step(model, optimizer, torch.randn(4, 64, 512))
    seconds_of(step, 3)
    repeats = max(int(SECONDS_PER_TURN / seconds_of(step, 2)), 1)
    with started_watchers() as watchers:
        turns: dict[str, Turn] = {
            "Nothing, with the straggler warning on": contextlib.nullcontext,
            "`roundel top`, and a scrape every 2 s": lambda: watching(watchers),
            "A timeline": recording,
        }
        times: dict[str, list[float]] = {title: [] for title in turns}
        cpu_seconds = dict.fromkeys(turns, 0.0)
        for _ in range(rounds):
            for title, turn in turns.items():
                cpu_seconds[title] -= monitoring_cpu_seconds(watchers)
                with turn():
                    times[title].append(seconds_of(step, repeats))
                cpu_seconds[title] += monitoring_cpu_seconds(watchers)
    base = next(iter(times.values()))
    rows = [
        [
            title,
            tables.duration(statistics.median(own)),
            f"{ratio(own, base):.3f}",
            f"{cpu_seconds[title] / (sum(own) * repeats * hvd.size()):.2%}",
        ]
        for title, own in times.items()
    ]
    if hvd.rank() == 0:
        print(tables.table(["Watched by", "A step", "Relative time", "Share of the CPU"], rows))


if __name__ == "__main__":
    main()
