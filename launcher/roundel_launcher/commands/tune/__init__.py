"""`roundel tune`: measures the algorithms on a cluster, and writes a tuning file."""

import argparse
import contextlib
import datetime
import os
import secrets
import shlex
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from roundel import __version__
from roundel_launcher.cli import run_flags
from roundel_launcher.commands import run
from roundel_launcher.commands.tune.table import Timing, size_text, tuning_file
from roundel_launcher.common.errors import LaunchError

MAX_ROUNDS = 100
LARGEST_SIZES = {size_text(1 << shift): 1 << shift for shift in range(10, 31)}


def define(parser: argparse.ArgumentParser) -> None:
    run_flags.define_placement(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("roundel-tuning.txt"),
        metavar="FILE",
        help="where to write the table (default: %(default)s)",
    )
    parser.add_argument(
        "--rounds",
        type=int,
        default=5,
        metavar="N",
        help="how often to time each algorithm and size (default: %(default)s)",
    )
    parser.add_argument(
        "--max-bytes",
        type=str.upper,
        choices=LARGEST_SIZES,
        default="16M",
        metavar="SIZE",
        help="the largest message, a power of two from 1K to 1G (default: %(default)s)",
    )
    parser.set_defaults(handler=_tune)


def _tune(options: argparse.Namespace) -> int:
    if options.num_proc < 2:
        raise LaunchError(f"-np is {options.num_proc}, but tuning takes at least 2 ranks")
    if not 1 <= options.rounds <= MAX_ROUNDS:
        raise LaunchError(f"--rounds is {options.rounds}, but it must be from 1 to {MAX_ROUNDS}")
    with _temporary_beside(options.output):
        pass  # Fail on a path that cannot be written now, not after the measurements.
    origin = f"Measured by Roundel {__version__} on {datetime.date.today()}."
    table = tuning_file(_measure(options), origin)
    with _temporary_beside(options.output) as temporary:
        temporary.write_text(table)
        temporary.replace(os.path.realpath(options.output))
    print(table.partition("\n\n")[0])
    path = shlex.quote(str(options.output.absolute()))
    print(f"\nTo use it, let every host see the file, and set ROUNDEL_TUNING_FILE={path}")
    return 0


def _measure(options: argparse.Namespace) -> list[Timing]:
    # Imported here, so that the other commands start without it.
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    progress = Progress(console=console, redirect_stdout=False, redirect_stderr=False)
    bar = progress.add_task("starting the ranks", total=None)
    timings = []

    def on_line(line: str) -> None:
        if timing := Timing.from_line(line):
            timings.append(timing)
            label = f"{timing.case.collective} {timing.algorithm} {size_text(timing.size)}"
            progress.update(bar, advance=1, total=timing.planned, description=f"{label:<29}")
        else:
            console.out(line, end="", highlight=False)

    worker = [sys.executable, "-m", "roundel_launcher.commands.tune.worker"]
    worker += [str(options.rounds), str(LARGEST_SIZES[options.max_bytes])]
    with progress, _capturing_stdout(on_line):
        status = run.launch(options, worker)
    if status != 0 or not timings or len(timings) != timings[0].planned:
        raise LaunchError(
            f"tuning did not finish, so {options.output} was not written", status or 1
        )
    return timings


@contextlib.contextmanager
def _capturing_stdout(on_line: Callable[[str], None]) -> Iterator[None]:
    """Pass each line of this process's standard output to `on_line`, on another thread."""
    reading, writing = os.pipe()
    sentinel = secrets.token_hex(16) + "\n"  # A lingering ssh may hold the pipe open.

    def read() -> None:
        with open(reading, errors="replace") as lines:
            for line in lines:
                if line.endswith(sentinel):
                    return
                on_line(line)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    stdout = os.dup(1)
    os.dup2(writing, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
        with open(writing, "w") as pipe:
            pipe.write(sentinel)
        reader.join()


@contextlib.contextmanager
def _temporary_beside(path: Path) -> Iterator[Path]:
    """A temporary path on the file system of `path`, so that it can replace it atomically."""
    try:
        if path.exists() and not path.is_file():
            raise LaunchError(f"cannot write {path}: it is not a regular file")
        folder = Path(os.path.realpath(path)).parent
        with tempfile.TemporaryDirectory(prefix=".roundel-tuning-", dir=folder) as temporary:
            yield Path(temporary, "table")
    except OSError as error:
        raise LaunchError(f"cannot write {path}: {error.strerror}") from None
