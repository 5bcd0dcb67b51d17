"""Prints each check as it ends, or all of them as JSON at the end."""

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.text import Text

from roundel import __version__
from roundel_launcher.commands.doctor.findings import Check, Finding, Severity, named
from roundel_launcher.common.text import counted

JSON_VERSION = 1
MAX_SHOWN = 10
STYLES = {"ok": "green", "skipped": "dim", "note": "cyan", "warning": "yellow", "error": "bold red"}
STATUS_WIDTH, NAME_WIDTH = 9, 11


def show_check(check: Check) -> None:
    if check.status in ("ok", "skipped"):
        _show(check.status, check.name, check.summary)
    for finding in check.findings[:MAX_SHOWN]:
        where = f"{named(finding.hosts)}: " if finding.hosts else ""
        _show(finding.severity.name.lower(), check.name, where + finding.problem)
        _show("", "", f"fix: {_fix(finding)}")
    if rest := check.findings[MAX_SHOWN:]:
        _show("", check.name, f"and {len(rest)} more, which --json lists")


def show_total(checks: Sequence[Check]) -> None:
    counts = Counter(finding.severity for check in checks for finding in check.findings)
    serious = (Severity.ERROR, Severity.WARNING)
    parts = [counted(counts[kind], kind.name.lower()) for kind in serious if counts[kind]]
    print(f"\n{' and '.join(parts) or 'No problems'} found.")


def show_json(checks: Sequence[Check], status: int, details: Mapping[str, object]) -> None:
    document = {
        "format": "roundel-doctor",
        "version": JSON_VERSION,
        "roundel": __version__,
        "exit_status": status,
        "checks": {check.name: check.status for check in checks},
        "findings": [
            {"check": check.name, **dataclasses.asdict(finding)}
            | {"severity": finding.severity.name.lower(), "fix": _fix(finding)}
            for check in checks
            for finding in check.findings
        ],
        **details,
    }
    print(json.dumps(document, indent=2))


def _fix(finding: Finding) -> str:
    """A command can name the host only if there is just one."""
    is_plain = len(finding.hosts) == 1 and " " not in finding.hosts[0]
    return re.sub(r"\bHOST\b", lambda _: finding.hosts[0] if is_plain else "HOST", finding.fix)


def _show(status: str, name: str, text: str) -> None:
    # Some of it comes from other hosts, and must not control the terminal.
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    head = Text.assemble(
        (status.ljust(STATUS_WIDTH), STYLES.get(status, "")), name.ljust(NAME_WIDTH)
    )
    console = Console(soft_wrap=True)
    width = max(40, console.width - len(head))
    for line in Text(text).wrap(console, width) if console.is_terminal else [Text(text)]:
        console.print(head + line)
        head = Text(" " * len(head))
