"""Starts the `roundel-bench` program that lies inside the package."""

import os
import sys

from roundel_launcher.info import prefix


def main() -> None:
    os.execv(prefix() / "bin/roundel-bench", ["roundel-bench", *sys.argv[1:]])
