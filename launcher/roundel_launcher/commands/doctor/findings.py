"""What the checks find, and how hosts are named in it."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import TypeVar

MAX_NAMED = 6
T = TypeVar("T")


class Severity(IntEnum):
    NOTE = 0  # Roundel copes, but other programs may not.
    WARNING = 1  # A job runs, but slowly, or only some jobs run.
    ERROR = 2  # A job fails.


@dataclass(frozen=True)
class Finding:
    severity: Severity
    # Empty, if it is about the whole job.
    hosts: tuple[str, ...]
    problem: str
    fix: str


def note(host: str, problem: str, fix: str) -> Finding:
    return Finding(Severity.NOTE, (host,), problem, fix)


def warning(host: str, problem: str, fix: str) -> Finding:
    return Finding(Severity.WARNING, (host,), problem, fix)


def error(host: str, problem: str, fix: str) -> Finding:
    return Finding(Severity.ERROR, (host,), problem, fix)


def split_advice(message: str, otherwise: str) -> tuple[str, str]:
    """Roundel's messages give the cause, a semicolon and the fix."""
    problem, _, fix = message.partition("; ")
    return problem, fix or otherwise


@dataclass
class Check:
    name: str
    summary: str
    findings: list[Finding] = field(default_factory=list)
    has_run: bool = True

    def __post_init__(self) -> None:
        """Merge findings that several hosts share, and put the worst first."""
        hosts: dict[Finding, dict[str, None]] = {}
        for finding in self.findings:
            hosts.setdefault(replace(finding, hosts=()), {}).update(dict.fromkeys(finding.hosts))
        merged = [replace(finding, hosts=tuple(names)) for finding, names in hosts.items()]
        self.findings = sorted(merged, key=lambda finding: -finding.severity)

    @property
    def status(self) -> str:
        if self.findings and self.findings[0].severity > Severity.NOTE:
            return self.findings[0].severity.name.lower()
        return "ok" if self.has_run else "skipped"

    @property
    def broken_hosts(self) -> set[str]:
        return {host for f in self.findings if f.severity == Severity.ERROR for host in f.hosts}


def skipped(name: str, reason: str) -> Check:
    return Check(name, reason, has_run=False)


def usual(values: Iterable[str]) -> str:
    """The most common value; among equals, the first."""
    return next((value for value, _ in Counter(values).most_common(1)), "")


def differences(what: str, values: Mapping[str, str], fix: str) -> Iterator[Finding]:
    """A warning for each host whose value is not the usual one."""
    norm = usual(values.values())
    others = named(host for host, value in values.items() if value == norm)
    for host, value in values.items():
        if value != norm:
            problem = f"{what} is {value or 'missing'}, but {norm or 'missing'} on {others}"
            yield warning(host, problem, fix)


def culprits_of(faults: Iterable[T], ends: Callable[[T], tuple[int, int]]) -> dict[int, list[T]]:
    """A few hosts that account for all faults, each with its faults. Ties go to the first end."""
    culprits, left = {}, list(faults)
    while left:
        counts = Counter(ends(fault)[side] for side in (0, 1) for fault in left)
        ((host, _),) = counts.most_common(1)
        culprits[host] = [fault for fault in left if host in ends(fault)]
        left = [fault for fault in left if host not in ends(fault)]
    return culprits


def named(hosts: Iterable[str]) -> str:
    """Short however many there are, as in "node[1-40], login and 3 more"."""
    runs: list[list[str]] = []
    for host in sorted(set(hosts), key=_numbered):
        stem, number, tail = _numbered(host)
        if runs and number > 0 and _numbered(runs[-1][-1]) == (stem, number - 1, tail):
            runs[-1].append(host)
        else:
            runs.append([host])
    rest = len(list(itertools.chain(*runs[MAX_NAMED:])))
    return ", ".join(map(_span, runs[:MAX_NAMED])) + (f" and {rest} more" if rest else "")


def _numbered(host: str) -> tuple[str, int, str]:
    """A name, cut around its last number."""
    match = re.fullmatch(r"(.*?)(\d+)(\D*)", host)
    return (match[1], int(match[2]), match[3]) if match else (host, -1, "")


def _span(run: list[str]) -> str:
    if len(run) < 3:
        return ", ".join(run)
    stem, _, tail = _numbered(run[0])
    first, last = (host.removeprefix(stem).removesuffix(tail) for host in (run[0], run[-1]))
    return f"{stem}[{first}-{last}]{tail}"
