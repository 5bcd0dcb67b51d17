"""The flags that these commands share."""

import argparse

_MAX_SECONDS = 3600


def seconds(text: str) -> float:
    value = float(text)
    if not 0 < value <= _MAX_SECONDS:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most {_MAX_SECONDS}")
    return value


def add_job(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", nargs="?", help="only the job with this id (default: all)")
