"""`roundel info`: shows the version, the available backends and the current settings."""

import argparse
from pathlib import Path

from roundel import _core


def prefix() -> Path:
    """The folder that holds the package's lib, include and bin."""
    return Path(_core.__file__).parent


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cmake-prefix",
        action="store_true",
        help="print only the folder to add to CMAKE_PREFIX_PATH",
    )
    parser.set_defaults(handler=_show)


def _show(options: argparse.Namespace) -> int:
    if options.cmake_prefix:
        print(prefix())
        return 0
    print(f"Roundel {_core.version()}\nCPU target: {_core.cpu_target()}\n\nBackends")
    for backend in _core.backends():
        print(f"  {backend.name:7}{'on' if backend.available else 'off':5}{backend.detail}")
    print("\nSettings")
    settings = _core.settings()
    width = max(len(setting.name) for setting in settings) + 2
    for setting in settings:
        changed = f"  (default: {setting.default_value or 'none'})"
        note = changed if setting.value != setting.default_value else ""
        print(f"  {setting.name:{width}}{setting.value}{note}".rstrip())
    for warning in _core.environment_warnings():
        print(f"\nWarning: {warning}")
    problems = [setting.problem for setting in settings if setting.problem]
    for problem in problems:
        print(f"\nError: {problem}")
    return 1 if problems else 0
