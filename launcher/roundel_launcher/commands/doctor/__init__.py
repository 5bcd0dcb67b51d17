"""`roundel doctor`: checks before a job what would otherwise fail inside it."""

import argparse

from roundel_launcher.cli import run_flags

MAX_TIMEOUT = 3600


def define(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 after an error, 2 for a bad command line, and else 0."
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--strict", action="store_true", help="exit with 1 after a warning too")
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=30.0,
        metavar="SECONDS",
        help="how long a host may take over one step (default: 30)",
    )
    run_flags.define_placement(parser, needs_size=False)
    parser.set_defaults(handler=_examine)


def _seconds(text: str) -> float:
    try:
        if 1 <= float(text) <= MAX_TIMEOUT:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {MAX_TIMEOUT}")


def _examine(options: argparse.Namespace) -> int:
    # Imported here, so that the other commands start without it.
    from roundel_launcher.commands.doctor.checks import examine

    return examine(options)
