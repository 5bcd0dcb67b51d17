"""What `./dev bench` measures. Each section returns the Markdown of one region of the page."""

import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import against_mpi
import bench_runs
import floors
import plots
import yardstick
from jobs import HERE, STEADY_MALLOC, launch, run
from yardstick import Case

COLLECTIVES = "allreduce reducescatter allgather broadcast alltoall reduce gather scatter sendrecv"


class Effort(NamedTuple):
    # None leaves it to each section.
    rounds: int | None
    # Too little to measure anything, but enough to see that it runs.
    is_trial: bool
    # Where the section's plot goes, if it has one.
    plot: Path


def collectives(effort: Effort) -> str:
    sizes = ["-e", "16K", "-n", "3"] if effort.is_trial else ["-e", "64M", "-w", "2"]
    command = [*bench_runs.BENCH, "-b", "16", "-f", "4", *sizes, "--collective"]
    rounds = effort.rounds or 3
    rows = {
        name: bench_runs.compare(2, [*command, name], "mpi", rounds)
        for name in [*COLLECTIVES.split(), "barrier"]
    }
    plots.leads_by_size(rows, effort.plot)
    sizes_shown = 16, 4 << 10, 1 << 20, 64 << 20
    allreduce = [row for row in rows["allreduce"] if row.size in sizes_shown]
    return "\n\n".join(
        [
            against_mpi.summary(rows),
            f"![MPI's time over Roundel's, by size]({effort.plot.name})",
            bench_runs.table(allreduce, "`MPI_Allreduce`"),
        ]
    )


def _yardstick(effort: Effort, cases: dict[str, Case]) -> str:
    """Each key is added to the titles of its case's rows."""
    rows = []
    for remark, case in cases.items():
        case = dataclasses.replace(case, rounds=effort.rounds or case.rounds)
        if effort.is_trial:
            case = dataclasses.replace(case, seconds=0.01, steps=1)
        note = f"{remark} (one round)" if case.rounds == 1 else remark
        rows += [(row.title + note, row) for row in yardstick.compare(case)]
    plots.times_by_library(rows, effort.plot)
    return f"{yardstick.table(rows)}\n\n![The same times]({effort.plot.name})"


def one_host(effort: Effort) -> str:
    return _yardstick(effort, {"": Case(), ", 4 ranks": Case(["resnet50"], ranks=4, rounds=1)})


def two_hosts(effort: Effort) -> str:
    return _yardstick(effort, {"": Case(["allreduce", "resnet50"], hosts=2, rounds=2)})


def slow_link(effort: Effort) -> str:
    case = Case(["resnet50", "train"], hosts=2, rate="1gbit", rounds=2, steps=9)
    cases = {
        "": case,
        ", compressed": dataclasses.replace(case, works=["train"], compression="int8"),
        ", 4 ranks": dataclasses.replace(case, works=["resnet50"], ranks=4, rounds=1),
    }
    return _yardstick(effort, cases)


def _program(name: str, is_a_job: bool = True) -> Callable[[Effort], str]:
    """A benchmark that prints its own table."""

    def section(effort: Effort) -> str:
        command = [*STEADY_MALLOC, sys.executable, HERE / name]
        command += ["--rounds", effort.rounds] if effort.rounds else []
        lines = (launch(2, command) if is_a_job else run(command)).splitlines()
        return "\n".join(line for line in lines if not line or line.startswith("|")).strip()

    return section


SECTIONS: dict[str, Callable[[Effort], str]] = {
    "collectives": collectives,
    "one-host": one_host,
    "two-hosts": two_hosts,
    "slow-link": slow_link,
    "floors": lambda _: floors.table(),
    "sharded": _program("sharded.py"),
    "torch-distributed": _program("torch_distributed.py"),
    "calls": _program("calls.py"),
    "alias": _program("alias.py"),
    "growth": _program("growth.py"),
    "guard": _program("gradients.py"),
    "recovery": _program("recovery.py", is_a_job=False),
}
