"""The command line."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence

from roundel import __version__
from roundel_launcher.cli import horovod_flags, run_flags
from roundel_launcher.commands import (
    doctor,
    info,
    metrics,
    report,
    run,
    status,
    timeline,
    top,
    tune,
)
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.text import log


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="roundel", description="Data-parallel training.")
    parser.add_argument("-v", "--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    run.define(
        commands.add_parser("run", help="start a program on several ranks", allow_abbrev=False)
    )
    doctor.define(commands.add_parser("doctor", help="check hosts before a job"))
    status.define(commands.add_parser("status", help="ask a live job what each rank is doing"))
    top.define(commands.add_parser("top", help="watch a live job's speed and its stragglers"))
    metrics.define(commands.add_parser("metrics", help="serve live jobs' metrics to Prometheus"))
    timeline.define(commands.add_parser("timeline", help="record a few seconds of a live job"))
    report.define(commands.add_parser("report", help="explain recorder dumps or a timeline"))
    tune.define(commands.add_parser("tune", help="measure the algorithms, and write a tuning file"))
    info.define(commands.add_parser("info", help="show the version, backends and settings"))
    return _dispatch(parser, lambda: run_flags.mark_program(_words(arguments)))


def horovodrun(arguments: Sequence[str] | None = None) -> int:
    """The `horovodrun` command. It is `roundel run`, but sets none of torchrun's variables."""
    parser = argparse.ArgumentParser(prog="horovodrun", allow_abbrev=False)
    run.define(parser)
    parser.set_defaults(is_for_torch=False)
    horovod_flags.relax_start_timeout(parser)
    return _dispatch(parser, lambda: run_flags.mark_program(["run", *_words(arguments)])[1:])


def _hold_standard_descriptors() -> None:
    """A closed one must go on refusing writes, and not be reused for the next file or socket."""
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)
    if sys.stderr is None:  # print would take standard output in its place.
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115


def _words(arguments: Sequence[str] | None) -> Sequence[str]:
    return sys.argv[1:] if arguments is None else arguments


def _dispatch(parser: argparse.ArgumentParser, words: Callable[[], list[str]]) -> int:
    _hold_standard_descriptors()
    try:
        options = parser.parse_args(words())
        status_code: int = options.handler(options)
        if sys.stdout is not None:
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, and Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except LaunchError as error:
        log(str(error))
        return error.status
    return status_code
