"""Runs workloads.py on Roundel, Horovod and Gloo in turn, and prints them side by side.

HOROVOD_ENV names a conda environment with Horovod, as `./dev bench` makes one.
"""

import argparse
import os
import socket
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common import tables
from benchmarks.common.jobs import ROOT, ROUNDEL_RUN, STEADY_MALLOC, json_in, on_test_hosts, run

LIBRARIES = "roundel", "horovod", "gloo"
WORKLOADS = "allreduce", "resnet50", "small", "train", "overhead", "idle"
HOROVOD = Path(os.environ.get("HOROVOD_ENV", ROOT / "build/real-horovod"))
INSTALLED = [
    each for each in LIBRARIES if each != "horovod" or (HOROVOD / "bin/horovodrun").exists()
]
# Test hosts share a kernel, so MPICH and UCX would otherwise use shared memory between them.
MPICH_OVER_TCP = ["MPIR_CVAR_NOLOCAL=1", "UCX_TLS=tcp,self", "UCX_NET_DEVICES=eth0"]
# The OpenBLAS in Horovod's environment ignores `torch.set_num_threads`.
RANK_ENV = [*STEADY_MALLOC, "OMP_NUM_THREADS=1"]
TITLES = {
    "resnet50": "ResNet-50's 161 gradients",
    "small": "1000 tensors of 1 KiB, one by one",
    "step": "A transformer's training step",
    "efficiency": "Scaling efficiency",
    "overhead": "Added to a step by each small parameter",
    "idle": "Share of a core while waiting",
}
# Each library's figures by name.
Round = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Case:
    works: Sequence[str] = WORKLOADS
    ranks: int = 2
    hosts: int = 1
    rate: str | None = None
    # Roundel's. The peers then use fp16, the smallest type that they offer.
    compression: str = "none"
    rounds: int = 3
    seconds: float = 0.5
    steps: int = 15


@dataclass(frozen=True)
class Row:
    name: str
    medians: dict[str, float]
    # How many times better Roundel is than the better peer: the median over the rounds.
    lead: float | None

    @property
    def title(self) -> str:
        return TITLES.get(self.name, f"Allreduce of {self.name}")

    def cells(self) -> list[str]:
        show = {"efficiency": "{:.2f}".format, "idle": "{:.1%}".format}
        values = (self.medians.get(library) for library in LIBRARIES)
        figures = ["" if v is None else show.get(self.name, tables.duration)(v) for v in values]
        return [*figures, "" if self.lead is None else tables.lead(self.lead)]


def _launchers(library: str, case: Case) -> list[list[object]]:
    """For each configuration of the library, a command that starts Python on all ranks."""
    is_multi_host = case.hosts > 1
    slots = ",".join(f"node{i + 1}:{case.ranks // case.hosts}" for i in range(case.hosts))
    if library == "roundel":
        where = ["-H", slots] if is_multi_host else []
        return [[*ROUNDEL_RUN, "-np", case.ranks, *where, *RANK_ENV, sys.executable]]
    if library == "gloo":
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        master, link = ("node1", "eth0") if is_multi_host else ("127.0.0.1", "lo")
        settings = [f"MASTER_ADDR={master}", f"MASTER_PORT={port}", f"GLOO_SOCKET_IFNAME={link}"]
        where = ["-H", slots] if is_multi_host else ["--oversubscribe"]
        mpirun = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "-np", case.ranks, *where]
        return [[*mpirun, *RANK_ENV, *settings, sys.executable]]
    where, settings = (["-hosts", slots], MPICH_OVER_TCP) if is_multi_host else ([], [])
    mpirun = [HOROVOD / "bin/mpirun", "-np", case.ranks, *where, *RANK_ENV, *settings]
    cycles = [1] if case.rate else [1, 0.1]  # In ms. On a capped link it does not matter.
    return [[*mpirun, f"HOROVOD_CYCLE_TIME={cycle}", HOROVOD / "bin/python"] for cycle in cycles]


def _best(name: str, values: Sequence[float]) -> float:
    return max(values) if name == "efficiency" else min(values)


def _measure(library: str, case: Case) -> dict[str, float]:
    """Each figure's best value over the library's configurations."""
    is_plain = library == "roundel" or case.compression == "none"
    work = ["-m", "benchmarks.training.workloads", library, *case.works, "--seconds", case.seconds]
    work += ["--steps", case.steps, "--compression", case.compression if is_plain else "fp16"]
    hosts: list[object] = []
    if case.hosts > 1:
        hosts, work = on_test_hosts(case.hosts, case.rate), [*work, "--link", "eth0"]
    runs = [json_in(run([*hosts, *launcher, *work])) for launcher in _launchers(library, case)]
    return {name: _best(name, [each[name] for each in runs]) for name in runs[0]}


def _lead(name: str, figures: Round) -> float:
    ours, *peers = (each[name] for each in figures.values())
    return ours / max(peers) if name == "efficiency" else min(peers) / ours


def compare(case: Case, libraries: Sequence[str] = INSTALLED) -> list[Row]:
    """Roundel comes first in `libraries`, if there are several."""
    rounds = [{each: _measure(each, case) for each in libraries} for _ in range(case.rounds)]
    rows = []
    for name in rounds[0][libraries[0]]:
        medians = {each: statistics.median(r[each][name] for r in rounds) for each in libraries}
        has_lead = len(libraries) > 1 and name != "idle"
        lead = statistics.median(_lead(name, each) for each in rounds) if has_lead else None
        rows.append(Row(name, medians, lead))
    return rows


def table(titled_rows: Sequence[tuple[str, Row]]) -> str:
    header = "Work", "Roundel", "Horovod", "Gloo", "Lead"
    return tables.table(header, ([title, *row.cells()] for title, row in titled_rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--peers", nargs="*", choices=INSTALLED[1:], default=INSTALLED[1:])
    parser.add_argument("--rate", help="a cap on each host's link, such as 1gbit")
    for name in "ranks", "hosts", "compression", "rounds", "seconds", "steps":
        default = getattr(Case, name)
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = vars(parser.parse_args())
    libraries = ["roundel", *options.pop("peers")]
    print(table([(row.title, row) for row in compare(Case(**options), libraries)]))


if __name__ == "__main__":
    main()
