"""Those of horovodrun's flags that `roundel run` would not have otherwise."""

import argparse
import functools
import shlex
from importlib.util import find_spec

from roundel import _core
from roundel_launcher.cli.arguments import Flags, Show, checked
from roundel_launcher.cli.horovod_options import OPTIONS, Option, number
from roundel_launcher.common.errors import LaunchError


def define(group: Flags) -> None:
    add = group.add_argument
    version = f"0.28.1 (Horovod's interface, by Roundel {_core.version()})"
    add("-v", "--version", action="version", version=version, help="show the versions")
    add("-cb", "--check-build", action=Show, const=_check_build, help="show what was built")
    add("--config-file", metavar="FILE", help="a YAML file of these values; flags beat it")
    add("--tcp", action="store_true", help="use only TCP between hosts, in NCCL too")
    for flag in ("--network-interfaces", "--network-interface"):
        add(flag, dest="interfaces", action="append", metavar="A,B", help="adds to --iface")
    add(
        "--binding-args",
        dest="mpi_args",
        action="extend",
        type=checked(shlex.split),
        metavar="ARGS",
        help="adds to --mpi-args",
    )
    add("--disable-cache", action="store_true", help="no effect: no check is ever cached")
    _define_controllers(group)
    for option in OPTIONS:
        if option.flag:
            _define_option(group, option)
    constant = functools.partial(add, dest="HOROVOD_LOG_HIDE_TIME", action="store_const")
    constant("--log-with-timestamp", const="0", help="as --log-time 1")
    constant("--log-without-timestamp", const="1", help="as --log-time 0")


def relax_start_timeout(parser: argparse.ArgumentParser) -> None:
    """Horovod's limit is for the hosts to answer, and not for the ranks to reach `init`."""
    action = parser._option_string_actions["--start-timeout"]
    action.dest, action.type = "HOROVOD_START_TIMEOUT", checked(number)
    action.help = "How many seconds the hosts have to answer."


def variables(options: argparse.Namespace) -> dict[str, str]:
    """What the file and these flags set. A flag beats the file, wherever it stands."""
    chosen = {}
    if options.config_file is not None:
        from roundel_launcher.cli import config_file

        chosen = config_file.read(options.config_file)
    chosen |= {k: v for k, v in vars(options).items() if k.startswith("HOROVOD_") and v is not None}
    if options.interfaces:
        chosen["ROUNDEL_IFACE"] = ",".join(options.interfaces)
    if options.tcp:
        chosen["NCCL_IB_DISABLE"] = "1"
    if len(controllers := {*options.controllers, *["gloo"] * options.no_mpi}) > 1:
        raise LaunchError("--gloo and --no-mpi cannot go with --mpi or --jsrun")
    if controllers:
        chosen["HOROVOD_CONTROLLER"] = "gloo" if "gloo" in controllers else "mpi"
    return chosen


def notes(options: argparse.Namespace) -> list[str]:
    """About flags that have no effect and no variable. The core logs those that have a variable."""
    lines = []
    if options.disable_cache:
        lines.append("--disable-cache has no effect here: the hosts are checked for every job")
    if "jsrun" in options.controllers:
        lines.append("--jsrun counts as --mpi here: mpirun starts the ranks")
    return lines


def _define_controllers(group: Flags) -> None:
    meanings = {"gloo": "as --no-mpi", "mpi": "fail if there is no MPI", "jsrun": "as --mpi"}
    for name, text in meanings.items():
        group.add_argument(
            f"--{name}",
            dest="controllers",
            action="append_const",
            const=name,
            default=[],
            help=text,
        )


def _define_option(group: Flags, option: Option) -> None:
    add = functools.partial(group.add_argument, dest=option.variable)
    variable = next(v for v in _core.horovod_variables() if v.name == option.variable)
    text = f"for {variable.setting}" if variable.setting else f"no effect: {variable.meaning}"
    if option.is_switch:
        add(option.flag, action="store_const", const=option.convert("true"), help=text)
        add(f"--no{option.flag[1:]}", action="store_const", const=option.convert("false"))
    else:
        add(option.flag, type=checked(option.convert), metavar="VALUE", help=text)


def _check_build() -> str:
    """Scripts parse this, so it keeps the layout that horovodrun has."""
    built = {backend.name for backend in _core.backends() if backend.built}
    has_mpi = not built.isdisjoint({"mpi", "mpich"})
    has_torch = find_spec("torch") is not None
    either = {"MPI": has_mpi, "Gloo": True}
    sections = {
        "Frameworks": {"TensorFlow": False, "PyTorch": has_torch, "MXNet": False},
        "Controllers": either,
        "Tensor Operations": {"NCCL": "cuda" in built, "DDL": False, "CCL": False, **either},
    }
    lines = [f"Roundel v{_core.version()}:"]
    for title, features in sections.items():
        lines += ["", f"Available {title}:"]
        lines += [f"    [{'X' if has else ' '}] {name}" for name, has in features.items()]
    lines += ["", "Gloo stands for a launch without MPI. `roundel info` shows what works here."]
    return "\n".join(lines)
