"""`roundel top`: shows how fast each rank of a running job goes, and which holds the others up."""

import argparse
import contextlib
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator

from roundel_launcher.commands.live import client, flags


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
    from rich.live import Live

    from roundel_launcher.commands.top import display

    jobs = client.query_counters(options.job)
    if not jobs:
        raise client.no_such_job(options.job)
    console = Console(highlight=False)
    if options.once or options.all or not console.is_interactive:
        if not console.is_terminal and "COLUMNS" not in os.environ:
            console.width = display.PIPE_WIDTH
        height = sys.maxsize if options.all else max(console.height - 1, display.LEAST_HEIGHT)
        with console.capture() as capture:
            console.print(display.render(jobs, console.width, height))
        print("\n".join(map(str.rstrip, capture.get().splitlines())))
        return 0 if all(rank["answered"] for job in jobs for rank in job["ranks"]) else 1

    with (
        contextlib.suppress(KeyboardInterrupt),
        _unbuffered_keys(),
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            live.update(display.render(jobs, console.width, console.height), refresh=True)
            if _waits_for_quit(options.interval):
                break
            jobs = client.query_counters(options.job)
    return 0


@contextlib.contextmanager
def _unbuffered_keys() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if os.isatty(0):
            stack.callback(termios.tcsetattr, 0, termios.TCSAFLUSH, termios.tcgetattr(0))
            tty.setcbreak(0)
        yield


def _waits_for_quit(seconds: float) -> bool:
    """Wait that long, and return whether the user has quit. Any other key ends the wait early."""
    if not os.isatty(0):
        time.sleep(seconds)
    elif select.select([0], [], [], seconds)[0]:
        keys = os.read(0, 64)
        return not keys or b"q" in keys.lower()
    return False
