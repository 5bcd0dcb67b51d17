"""`roundel tune`: measures the algorithms on a cluster, and writes a tuning file."""

import argparse
import contextlib
import datetime
import os
import secrets
import shlex
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from roundel import __version__
from roundel_launcher.cli import run_flags
from roundel_launcher.commands import run
from roundel_launcher.commands.tune.table import Timing, size_text, tuning_file
from roundel_launcher.common.errors import LaunchError

MOST_ROUNDS = 100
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
    if not 1 <= options.rounds <= MOST_ROUNDS:
        raise LaunchError(f"--rounds is {options.rounds}, but it must be from 1 to {MOST_ROUNDS}")
    with _draft_of(options.output):
        pass  # A path that cannot be written shows now, and not after the measurements.
    origin = f"Measured by Roundel {__version__} on {datetime.date.today()}."
    table = tuning_file(_measure(options), origin)
    with _draft_of(options.output) as draft:
        draft.write_text(table)
        draft.replace(os.path.realpath(options.output))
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

    def take(line: str) -> None:
        if timing := Timing.from_line(line):
            timings.append(timing)
            label = f"{timing.contest.collective} {timing.algorithm} {size_text(timing.size)}"
            progress.update(bar, advance=1, total=timing.planned, description=f"{label:<29}")
        else:
            console.out(line, end="", highlight=False)

    worker = [sys.executable, "-m", "roundel_launcher.commands.tune.worker"]
    worker += [str(options.rounds), str(LARGEST_SIZES[options.max_bytes])]
    with progress, _diverting_stdout(take):
        status = run.launch(options, worker)
    if status != 0 or not timings or len(timings) != timings[0].planned:
        raise LaunchError(
            f"tuning did not finish, so {options.output} was not written", status or 1
        )
    return timings


@contextlib.contextmanager
def _diverting_stdout(take: Callable[[str], None]) -> Iterator[None]:
    """Give `take` each line that reaches this process's standard output, on another thread."""
    reading, writing = os.pipe()
    last_line = secrets.token_hex(16) + "\n"  # A lingering ssh may keep the pipe from ending.

    def read() -> None:
        with open(reading, errors="replace") as lines:
            for line in lines:
                if line.endswith(last_line):
                    return
                take(line)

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
            pipe.write(last_line)
        reader.join()


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """A new file beside `path`, which can take its place in one step once it is whole."""
    try:
        if path.exists() and not path.is_file():
            raise LaunchError(f"cannot write {path}: it is not a regular file")
        draft = Path(os.path.realpath(path)).with_name(f".roundel-tuning-{secrets.token_hex(4)}")
        draft.touch(exist_ok=False)
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise LaunchError(f"cannot write {path}: {error.strerror}") from None
