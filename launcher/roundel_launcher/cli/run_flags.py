"""The flags of `roundel run`, and what they say. `doctor` and `tune` have some of them too."""

import argparse
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from roundel import _core
from roundel._limits import MAX_RANKS
from roundel_launcher.backends.base import BackendOptions
from roundel_launcher.cli import arguments, elastic_flags, horovod_flags
from roundel_launcher.common import hosts
from roundel_launcher.common.environment import IDENTITY_VARIABLES
from roundel_launcher.common.errors import LaunchError

BIND_CHOICES = ("cores", "none")
# The settings' flags that horovodrun has too. Only horovodrun's flags may be abbreviated.
SHARED_FLAGS = ("--cache-capacity", "--start-timeout", "--log-level")
# This setting gets no flag of its own, since horovodrun has one of that name without a value.
SWITCHED_SETTING = "ROUNDEL_TIMELINE_MARK_CYCLES"
# Its flag takes no value.
SERVE_SETTING = "ROUNDEL_SERVE_TORCH_DISTRIBUTED"
# The flags of the job that horovodrun lacks.
OWN_FLAGS = {"--no-mpi", "--no-kill", "--serve-torch-distributed"}


def define(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -np N [-H HOSTS] [FLAG ...] PROGRAM [ARGUMENT ...]"
    main = parser.add_argument_group("the job")
    _define_hosts(main, needs_size=True)
    _define_extras(main)
    settings = _define_settings(parser)
    horovod = parser.add_argument_group(
        "horovodrun", "All its flags work, such as --gloo, --config-file and --check-build."
    )
    horovod_flags.define(horovod)
    elastic = parser.add_argument_group(
        "elastic jobs", "With --min-np or --host-discovery-script, ranks may come and go."
    )
    elastic_flags.define(elastic)
    arguments.fold_help(parser, [settings, horovod, elastic])
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    horovods = {flag for group in (main, horovod, elastic) for flag in arguments.flags_of(group)}
    shortenable = sorted({*horovods, *SHARED_FLAGS} - OWN_FLAGS)
    parser.set_defaults(shortenable=shortenable, is_for_torch=True)


def define_placement(parser: argparse.ArgumentParser, needs_size: bool = True) -> None:
    """Add the flags that `run.launch` reads."""
    _define_hosts(parser, needs_size)
    _define_settings(parser)
    parser.set_defaults(output_filename=None, prefix_output_with_timestamp=False, verbose=False)
    parser.set_defaults(mpi_args=None, tcp=False, no_kill=False, is_for_torch=True)


def mark_program(words: Sequence[str]) -> list[str]:
    """Put "--" before the program, if the command is `run`."""
    if list(words[:1]) != ["run"]:
        return list(words)
    define(parser := argparse.ArgumentParser())
    return ["run", *arguments.mark_program(words[1:], parser, parser.get_default("shortenable"))]


def check_size(size: int) -> None:
    if not 1 <= size <= MAX_RANKS:
        raise LaunchError(f"-np is {size}, but it must be from 1 to {MAX_RANKS}")


def settings_of(options: argparse.Namespace) -> dict[str, str]:
    """The variables that the flags set."""
    return {k: v for k, v in vars(options).items() if k.startswith("ROUNDEL_") and v is not None}


def slots_of(options: argparse.Namespace) -> hosts.Slots:
    """If no host is named, this one has a slot for each rank."""
    if options.hosts is not None:
        return hosts.parse_list(options.hosts)
    if options.hostfile is not None:
        return hosts.read_file(options.hostfile)
    return {hosts.Host("localhost"): 1 if options.num_proc is None else options.num_proc}


def backend_options(options: argparse.Namespace) -> BackendOptions:
    port, key = options.ssh_port, options.ssh_identity_file
    if port is not None and not 1 <= port <= 65535:
        raise LaunchError(f"--ssh-port is {port}, but it must be from 1 to 65535")
    if key is not None and not os.access(os.path.expanduser(key), os.R_OK):
        raise LaunchError(f"cannot read the ssh identity file {key}")
    return BackendOptions(port, key)


def _define_hosts(group: arguments.Flags, needs_size: bool) -> None:
    group.add_argument(
        "-np", "--num-proc", type=int, required=needs_size, metavar="N", help="the number of ranks"
    )
    where = group.add_mutually_exclusive_group()
    where.add_argument("-H", "--hosts", help="hosts and their slots, as in a:4,b:4")
    where.add_argument(
        "-hostfile", "--hostfile", metavar="FILE", help="lines of `host slots=4` or `host:4`"
    )
    group.add_argument("-p", "--ssh-port", type=int, metavar="PORT", help="the port for ssh")
    group.add_argument("-i", "--ssh-identity-file", metavar="FILE", help="the key for ssh")
    group.add_argument(
        "--no-mpi",
        action="store_true",
        help="start the ranks without mpirun; the default where MPI is absent",
    )


def _define_extras(group: arguments.Flags) -> None:
    group.add_argument(
        "--serve-torch-distributed",
        dest=SERVE_SETTING,
        action="store_const",
        const="1",
        help="use Roundel where the program asks for gloo, nccl or the default backend",
    )
    group.add_argument(
        "--no-kill",
        action="store_true",
        help="leave the other ranks running when a rank or host fails; implies --no-mpi",
    )
    group.add_argument(
        "--mpi-args",
        action="extend",
        type=arguments.checked(shlex.split),
        metavar="ARGS",
        help="more arguments for mpirun",
    )
    group.add_argument(
        "--output-filename",
        type=Path,
        metavar="DIR",
        help="also write each rank's output to DIR/rank.N/stdout and stderr",
    )
    group.add_argument(
        "-prefix-timestamp",
        "--prefix-output-with-timestamp",
        action="store_true",
        help="start each line of output with the time",
    )
    group.add_argument("--verbose", action="store_true", help="say what is started, and where")


def _define_settings(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group(
        "settings", "Each ROUNDEL_ variable has a flag, such as --log-level info or --bind."
    )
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
        elif name not in (*IDENTITY_VARIABLES, SWITCHED_SETTING, SERVE_SETTING):
            default = setting.default_value or "none"
            text = f"{setting.help} It is {setting.accepts} (default: {default})."
            group.add_argument(flag, dest=name, metavar="VALUE", help=text.replace("%", "%%"))
    return group
