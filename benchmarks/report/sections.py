"""What `./dev bench` measures. Each section returns the Markdown of one region of the page."""

import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.collectives import against_mpi, lower_bounds
from benchmarks.common.jobs import STEADY_MALLOC, launch, run
from benchmarks.report import plots
from benchmarks.training import yardstick
from benchmarks.training.yardstick import Case

# XLA allocates large buffers on its own threads, which glibc would map anew in each step.
XLA_MALLOC = "MALLOC_ARENA_MAX=1", "MALLOC_MMAP_MAX_=0"


class Options(NamedTuple):
    # None means each section's default.
    rounds: int | None
    # A trial is too short to measure anything, and only checks that the section runs.
    is_trial: bool
    # Where the section's plot goes, if it has one.
    plot: Path


def collectives(options: Options) -> str:
    largest = 16 << 10 if options.is_trial else against_mpi.LARGEST
    rows = against_mpi.compare(rounds=options.rounds or 7, largest=largest)
    plots.leads_by_size(against_mpi.by_collective(rows), options.plot)
    sizes_shown = 16, 4 << 10, 1 << 20, 64 << 20
    allreduce = [row for row in rows if row.collective == "allreduce" and row.size in sizes_shown]
    return "\n\n".join(
        [
            against_mpi.summary(rows),
            f"![The fastest MPI's time over Roundel's, by size]({options.plot.name})",
            against_mpi.table(allreduce),
        ]
    )


def _yardstick(options: Options, cases: dict[str, Case]) -> str:
    """Each key is appended to the titles of its case's rows."""
    rows = []
    for remark, case in cases.items():
        case = dataclasses.replace(case, rounds=options.rounds or case.rounds)
        if options.is_trial:
            case = dataclasses.replace(case, seconds=0.01, steps=1)
        note = f"{remark} (one round)" if case.rounds == 1 else remark
        rows += [(row.title + note, row) for row in yardstick.compare(case)]
    plots.times_by_library(rows, options.plot)
    return f"{yardstick.table(rows)}\n\n![The same times]({options.plot.name})"


def one_host(options: Options) -> str:
    return _yardstick(options, {"": Case(), ", 4 ranks": Case(["resnet50"], ranks=4, rounds=1)})


def two_hosts(options: Options) -> str:
    return _yardstick(options, {"": Case(["allreduce", "resnet50"], hosts=2, rounds=2)})


def slow_link(options: Options) -> str:
    case = Case(["resnet50", "train"], hosts=2, rate="1gbit", rounds=2, steps=9)
    cases = {
        "": case,
        ", compressed": dataclasses.replace(case, works=["train"], compression="int8"),
        ", 4 ranks": dataclasses.replace(case, works=["resnet50"], ranks=4, rounds=1),
    }
    return _yardstick(options, cases)


def _program(module: str, *variables: str, is_a_job: bool = True) -> Callable[[Options], str]:
    """A benchmark that prints its own table."""

    def section(options: Options) -> str:
        command = [*STEADY_MALLOC, *variables, sys.executable, "-m", f"benchmarks.{module}"]
        command += ["--rounds", options.rounds] if options.rounds else []
        lines = (launch(2, command) if is_a_job else run(command)).splitlines()
        return "\n".join(line for line in lines if not line or line.startswith("|")).strip()

    return section


SECTIONS: dict[str, Callable[[Options], str]] = {
    "collectives": collectives,
    "one-host": one_host,
    "two-hosts": two_hosts,
    "slow-link": slow_link,
    "lower-bounds": lambda _: lower_bounds.table(),
    "sharded": _program("training.sharded"),
    "torch-distributed": _program("training.torch_distributed"),
    "tensorflow": _program("training.tensorflow_step", is_a_job=False),
    "jax": _program("training.jax_step", *XLA_MALLOC),
    "calls": _program("collectives.calls"),
    "alias": _program("training.alias"),
    "growth": _program("collectives.growth"),
    "nan-check": _program("collectives.nan_check"),
    "monitoring": _program("training.monitoring"),
    "recovery": _program("training.recovery", is_a_job=False),
}
