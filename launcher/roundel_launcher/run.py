"""`roundel run`: starts a program on several ranks."""

import argparse
import os
import secrets
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from roundel import _core
from roundel_launcher import cluster, environment, hosts, local, mpirun
from roundel_launcher.cores import usable_cores
from roundel_launcher.environment import IDENTITY_VARIABLES
from roundel_launcher.environment import THREAD_VARIABLES as THREAD_VARIABLES
from roundel_launcher.job import MOST_RANKS, LaunchError, Share
from roundel_launcher.output import Printer
from roundel_launcher.remote import Ssh

BIND_CHOICES = ("cores", "none")
SHORT_FLAGS_WITH_VALUE = ("-np", "-H", "-hostfile", "-p", "-i")
LONG_FLAGS_WITHOUT_VALUE = ("--help", "--no-mpi", "--bind")


def define(parser: argparse.ArgumentParser) -> None:
    define_placement(parser)
    parser.add_argument(
        "--output-filename",
        type=Path,
        metavar="DIR",
        help="also write each rank's output to DIR/rank.N/stdout and stderr",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    parser.set_defaults(handler=_run)


def define_placement(parser: argparse.ArgumentParser, needs_size: bool = True) -> None:
    """Add the flags that `launch` reads."""
    parser.add_argument(
        "-np", "--num-proc", type=int, required=needs_size, metavar="N", help="the number of ranks"
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("-H", "--hosts", help="hosts and their slots, as in a:4,b:4")
    where.add_argument(
        "-hostfile", "--hostfile", metavar="FILE", help="lines of `host slots=4` or `host:4`"
    )
    parser.add_argument("-p", "--ssh-port", type=int, metavar="PORT", help="the port for ssh")
    parser.add_argument("-i", "--ssh-identity-file", metavar="FILE", help="the key for ssh")
    parser.add_argument(
        "--no-mpi",
        action="store_true",
        help="start the ranks without mpirun; the default where MPI is absent",
    )
    parser.set_defaults(output_filename=None)
    _define_settings(parser)


def mark_program(arguments: Sequence[str]) -> list[str]:
    """Put "--" before the program of `run`, since argparse would see flags in its arguments."""
    words, at = list(arguments), 1
    while words[:1] == ["run"] and at < len(words) and (word := words[at]) != "--":
        if not word.startswith("-"):
            return [*words[:at], "--", *words[at:]]
        if word == "--bind" and (value := "".join(words[at + 1 : at + 2]).lower()) in BIND_CHOICES:
            words[at : at + 2] = [f"--bind={value}"]
        is_long = word.startswith("--") and "=" not in word and word not in LONG_FLAGS_WITHOUT_VALUE
        at += 2 if is_long or word in SHORT_FLAGS_WITH_VALUE else 1
    return words


def launch(options: argparse.Namespace, command: list[str]) -> int:
    """Run a job to its end, and return its exit status."""
    size = options.num_proc
    if not 1 <= size <= MOST_RANKS:
        raise LaunchError(f"-np is {size}, but it must be from 1 to {MOST_RANKS}")
    places = hosts.place(size, slots_of(options))
    ssh = ssh_of(options)
    environment.prepare(settings_of(options))
    with ThreadPoolExecutor(32) as pool:  # A name may be slow to resolve.
        is_here = dict(zip(places, pool.map(hosts.Host.is_this_one, places), strict=True))
    printer = Printer()
    if options.output_filename is not None:
        printer.copy_into(options.output_filename, size)
    mpi = None if options.no_mpi else mpirun.find()
    if all(is_here.values()):
        return _launch_here(size, command, mpi, printer)
    ways = {host: None if is_here[host] else ssh for host in places}
    return cluster.launch(places, ways, command, mpi, printer)


def _define_settings(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings", "Each sets its ROUNDEL_ variable for the job.")
    for setting in _core.settings():
        name = setting.name
        flag = "--" + name.removeprefix("ROUNDEL_").lower().replace("_", "-")
        if flag == "--bind":
            # With an optional value, it would swallow the program's name.
            for choice, flags in zip(BIND_CHOICES, ([flag], []), strict=True):
                text = setting.help if flags else argparse.SUPPRESS
                spellings = [*flags, f"{flag}={choice}"]
                group.add_argument(
                    *spellings, dest=name, action="store_const", const=choice, help=text
                )
        elif name not in IDENTITY_VARIABLES:
            default = setting.default_value or "none"
            text = f"{setting.help} It is {setting.accepts} (default: {default})."
            group.add_argument(flag, dest=name, metavar="VALUE", help=text.replace("%", "%%"))


def _run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise LaunchError("no program to run; try: roundel run -np 2 python train.py")
    return launch(options, command)


def settings_of(options: argparse.Namespace) -> dict[str, str]:
    """The variables that the flags set."""
    return {k: v for k, v in vars(options).items() if k.startswith("ROUNDEL_") and v is not None}


def slots_of(options: argparse.Namespace) -> hosts.Slots:
    if options.hosts is not None:
        return hosts.parse_list(options.hosts)
    if options.hostfile is not None:
        return hosts.read_file(options.hostfile)
    return {hosts.Host("localhost"): options.num_proc}


def ssh_of(options: argparse.Namespace) -> Ssh:
    port, key = options.ssh_port, options.ssh_identity_file
    if port is not None and not 1 <= port <= 65535:
        raise LaunchError(f"--ssh-port is {port}, but it must be from 1 to 65535")
    if key is not None and not os.access(os.path.expanduser(key), os.R_OK):
        raise LaunchError(f"cannot read the ssh identity file {key}")
    return Ssh(port, key)


def _launch_here(size: int, command: list[str], mpi: mpirun.Mpi | None, printer: Printer) -> int:
    if shutil.which(command[0]) is None:
        raise LaunchError(f"cannot run {command[0]!r}: no such executable", 127)
    variables = os.environ | environment.thread_counts(usable_cores(), size)
    if mpi is None:
        variables |= environment.meeting(size, secrets.token_hex(16))
    starter = mpi.command([mpirun.Node("127.0.0.1", size)], command) if mpi else None
    share = Share(list(range(size)), command, variables, starter, mpi.name if mpi else "")
    return local.launch(share, printer)
