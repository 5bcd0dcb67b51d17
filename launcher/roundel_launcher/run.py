"""`roundel run`: starts a program on several ranks of this host."""

import argparse
import os
import shutil

from roundel import _core
from roundel_launcher import local, mpirun
from roundel_launcher.cores import usable_cores
from roundel_launcher.job import Job, LaunchError

MOST_RANKS = 1024
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
IDENTITY_VARIABLES = ("ROUNDEL_RANK", "ROUNDEL_SIZE", "ROUNDEL_RENDEZVOUS", "ROUNDEL_SECRET")


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-np", "--num-proc", type=int, required=True, metavar="N", help="the number of ranks"
    )
    parser.add_argument(
        "--no-mpi",
        action="store_true",
        help="start the ranks without mpirun; the default where Open MPI is absent",
    )
    settings = parser.add_argument_group("settings", "Each sets its ROUNDEL_ variable for the job.")
    for setting in _core.settings():
        if setting.name not in IDENTITY_VARIABLES:
            flag = "--" + setting.name.removeprefix("ROUNDEL_").lower().replace("_", "-")
            default = setting.default_value or "none"
            text = f"{setting.help} It is {setting.accepts} (default: {default}).".replace(
                "%", "%%"
            )
            settings.add_argument(flag, dest=setting.name, metavar="VALUE", help=text)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    parser.set_defaults(handler=_run)


def _run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not 1 <= options.num_proc <= MOST_RANKS:
        raise LaunchError(f"-np is {options.num_proc}, but it must be from 1 to {MOST_RANKS}")
    if not command:
        raise LaunchError("no program to run; try: roundel run -np 2 python train.py")
    if shutil.which(command[0]) is None:
        raise LaunchError(f"cannot run {command[0]!r}: no such executable", 127)
    job = Job(options.num_proc, command, _environment(options))
    launch = local.launch if options.no_mpi or not mpirun.is_usable() else mpirun.launch
    try:
        return launch(job)
    except OSError as error:
        raise LaunchError(f"cannot start {command[0]!r}: {error}", 126) from None


def _environment(options: argparse.Namespace) -> dict[str, str]:
    for name, value in vars(options).items():
        if name.startswith("ROUNDEL_") and value is not None:
            os.environ[name] = value
    for name in IDENTITY_VARIABLES:
        os.environ.pop(name, None)
    for setting in _core.settings():
        if setting.problem:
            raise LaunchError(setting.problem)
    defaults = {"PYTHONUNBUFFERED": "1"}
    if not any(name in os.environ for name in THREAD_VARIABLES):
        threads = max(1, usable_cores() // options.num_proc)
        defaults |= dict.fromkeys(THREAD_VARIABLES, str(threads))
    return defaults | dict(os.environ)
