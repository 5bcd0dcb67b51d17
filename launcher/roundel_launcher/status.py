"""`roundel status`."""

import argparse


def define(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(handler=lambda _: parser.error("not built yet"))
