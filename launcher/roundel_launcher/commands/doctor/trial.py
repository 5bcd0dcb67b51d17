"""Runs a small job through the real launcher, which checks an allreduce and times the links."""

import contextlib
import itertools
import json
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from subprocess import PIPE, STDOUT

from roundel import _core
from roundel._limits import MAX_RANKS
from roundel_launcher.backends.base import BackendOptions
from roundel_launcher.commands.doctor.findings import Check, Finding, Severity, split_advice
from roundel_launcher.commands.doctor.links import Link
from roundel_launcher.common.hosts import Host
from roundel_launcher.common.lines import read_in_background
from roundel_launcher.common.text import counted

MARK = "roundel-doctor "
EXIT_TIMEOUT = 2.0
DEFAULT_FIX = "run `roundel run --log-level info` on these hosts to see how far it gets"


@dataclass
class Outcome:
    step: str = "starting"
    is_checked: bool = False
    failure: str = ""
    links: list[Link] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The launcher's first message, and the last line from anything else.
    launcher_error: str = ""
    last_line: str = ""

    def take(self, line: str) -> bool:
        """Return whether the line shows progress."""
        if MARK in line:
            report = json.loads(line.partition(MARK)[2])
            self.step = report.get("step", self.step)
            self.is_checked |= report.get("is_checked", False)
            self.failure = self.failure or report.get("failure", "")
            self.links += [Link(*fields) for fields in report.get("links", [])]
            return True
        if logged := re.search(r" warning: (.*)", line):
            self.warnings.append(logged[1])
        elif line.startswith("roundel: this is job "):
            pass
        elif line.startswith("roundel: "):
            self.launcher_error = self.launcher_error or line.removeprefix("roundel: ").strip()
        elif re.search(r"\w", text := re.sub(r"^\[\d+\]<\w+>:", "", line)):
            self.last_line = text.strip()
        return False


class Trial:
    def __init__(self, slots: Mapping[Host, int], options: BackendOptions, timeout: float) -> None:
        # Two ranks on a host put its shared memory to the test, and more would add nothing.
        most = 2 if 2 * len(slots) <= MAX_RANKS else 1
        self._ranks = {h: min(n, most) if len(slots) > 1 else 2 for h, n in slots.items()}
        self._options = options
        self._timeout = timeout
        self.links: list[Link] = []

    def check(self, mpi: str) -> Check:
        """If the job fails through `mpi`, a second one without it tells whether MPI is at fault."""
        outcome = first = self._run(uses_mpi=bool(mpi))
        if first.failure and mpi:
            outcome = self._run(uses_mpi=False)
        self.links = outcome.links
        findings = [
            Finding(Severity.WARNING, (), *split_advice(text, DEFAULT_FIX))
            for text in outcome.warnings
            if text not in _core.environment_warnings()  # The check of the settings has those.
        ]
        if outcome.failure:
            problem, fix = split_advice(outcome.failure, DEFAULT_FIX)
            findings.append(Finding(Severity.ERROR, (), f"a job fails: {problem}", fix))
        elif first.failure:
            problem = f"a job works without {mpi}, but fails through it: {first.failure}"
            fix = "use `roundel run --no-mpi`, or repair MPI and its variables"
            findings.append(Finding(Severity.ERROR, (), problem, fix))
        ranks, hosts = sum(self._ranks.values()), counted(len(self._ranks), "host")
        way = f"through {mpi}" if mpi else "without MPI"
        return Check("allreduce", f"right on {ranks} ranks of {hosts}, started {way}", findings)

    def _run(self, uses_mpi: bool) -> Outcome:
        outcome = Outcome()
        # Roundel's own limits come first, since their errors name the rank.
        limits = dict.fromkeys(
            ("ROUNDEL_START_TIMEOUT", "ROUNDEL_PEER_TIMEOUT"), f"{self._timeout}"
        )
        timeout = 2 * self._timeout
        with self._command(uses_mpi) as command, _started(command, os.environ | limits) as job:
            assert job.stdout
            lines = read_in_background(job.stdout)
            deadline = time.monotonic() + timeout
            try:
                while line := lines.get(timeout=max(0, deadline - time.monotonic()))[1]:
                    if outcome.take(line.decode(errors="replace")):
                        deadline = time.monotonic() + timeout
                    elif time.monotonic() > deadline:
                        raise queue.Empty
                if (status := job.wait(timeout)) or not outcome.is_checked:
                    said = " ".join(filter(None, [outcome.launcher_error, outcome.last_line]))
                    outcome.failure = outcome.failure or said or f"it ends with status {status}"
            except (queue.Empty, subprocess.TimeoutExpired):
                hang = f"it stood still for {timeout:g} s while {outcome.step}"
                outcome.failure = outcome.failure or hang
        return outcome

    @contextlib.contextmanager
    def _command(self, uses_mpi: bool) -> Iterator[list[str]]:
        *leaders, size = itertools.accumulate(self._ranks.values(), initial=0)
        with tempfile.NamedTemporaryFile("w", prefix="roundel-hosts-") as file:
            for host, count in self._ranks.items():
                print(host, f"slots={count}", f"port={host.port}" * bool(host.port), file=file)
            file.flush()
            flags = {
                "--num-proc": size,
                "--hostfile": file.name,
                "--ssh-port": self._options.ssh_port,
                "--ssh-identity-file": self._options.ssh_identity_file,
            }
            words = [f"{flag}={value}" for flag, value in flags.items() if value]
            launcher = [*_python("roundel"), "run", *words, *["--no-mpi"] * (not uses_mpi)]
            yield [
                *launcher,
                *_python("roundel_launcher.commands.doctor.trial_rank"),
                *map(str, leaders),
            ]


def _python(module: str) -> list[str]:
    """Like `python -m`, which would let a file in the working directory shadow a module."""
    start = (
        f"import sys; del sys.path[0]; import runpy; runpy.run_module({module!r}, {{}}, '__main__')"
    )
    return [sys.executable, "-c", start]


@contextlib.contextmanager
def _started(command: list[str], variables: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    job = subprocess.Popen(
        command, env=variables, stdin=subprocess.DEVNULL, stdout=PIPE, stderr=STDOUT
    )
    try:
        yield job
    finally:
        job.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(EXIT_TIMEOUT)
        job.kill()  # Its ranks do not outlive it.
