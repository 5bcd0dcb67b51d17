"""`roundel top`: shows how fast each rank of a running job goes, and which holds the others up."""

import argparse
import contextlib
import io
import os
import signal
import sys
from typing import TYPE_CHECKING

from roundel_launcher.commands.live import client, flags
from roundel_launcher.commands.top import terminal

if TYPE_CHECKING:
    from rich.console import Console


def define(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Show each rank's speed and waits, in your jobs that have a rank on this host. Press q to "
        "quit."
    )
    flags.add_job(parser)
    parser.add_argument(
        "-d",
        "--interval",
        type=flags.seconds,
        default=2.0,
        metavar="SECONDS",
        help="the time between updates (default: 2)",
    )
    parser.add_argument(
        "--once", action="store_true", help="print once and exit, as when the output is a pipe"
    )
    parser.add_argument("--all", action="store_true", help="print a row for every rank, once")
    parser.set_defaults(handler=_show)


def _show(options: argparse.Namespace) -> int:
    # The other commands need not pay for these imports.
    from rich.console import Console

    from roundel_launcher.commands.top import display

    jobs = client.query_counters(options.job)
    if not jobs:
        raise client.no_such_job(options.job)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Names and ellipses may not be in its encoding.
    console = Console(highlight=False)
    if options.once or options.all or not console.is_interactive:
        if not console.is_terminal and "COLUMNS" not in os.environ:
            console.width = display.PIPE_WIDTH
        height = sys.maxsize if options.all else max(console.height - 1, display.LEAST_HEIGHT)
        with console.capture() as capture:
            console.print(display.render(jobs, console.width, height, console.encoding))
        print("\n".join(map(str.rstrip, capture.get().splitlines())))
        return 0 if all(rank["answered"] for job in jobs for rank in job["ranks"]) else 1

    with contextlib.suppress(KeyboardInterrupt):
        while _watch(console, jobs, options) is terminal.Event.SUSPEND:
            signal.raise_signal(signal.SIGTSTP)
            jobs = client.query_counters(options.job)
    return 0


def _watch(
    console: "Console", jobs: list[client.Json], options: argparse.Namespace
) -> terminal.Event:
    """Update the screen until the user quits or suspends the command, and then restore it."""
    from rich.live import Live

    from roundel_launcher.commands.top import display

    with (
        terminal.take_over() as user,
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            screen = display.render(jobs, console.width, console.height, console.encoding)
            live.update(screen, refresh=True)
            if (event := user.wait(options.interval)) is not terminal.Event.REFRESH:
                return event
            jobs = client.query_counters(options.job)
