"""`roundel run`: starts a program on several ranks."""

import argparse
import dataclasses
import os
import secrets
import shlex
import shutil
from collections.abc import Mapping, Sequence

from roundel_launcher.agent import mpirun
from roundel_launcher.agent.cgroups import usable_cores
from roundel_launcher.agent.probe import spare_port
from roundel_launcher.cli import elastic_flags, horovod_flags, run_flags
from roundel_launcher.cli.run_flags import settings_of, slots_of, ssh_of
from roundel_launcher.common import environment, hosts
from roundel_launcher.common.errors import LaunchError, Share
from roundel_launcher.common.interfaces import LOOPBACK
from roundel_launcher.driver import fixed as cluster
from roundel_launcher.driver import local
from roundel_launcher.driver.elastic import policy as elastic_conductor
from roundel_launcher.driver.elastic.pool import ElasticJob
from roundel_launcher.driver.output import Printer, tell
from roundel_launcher.driver.rank_variables import Seating
from roundel_launcher.network import libraries


def define(parser: argparse.ArgumentParser) -> None:
    run_flags.define(parser)
    parser.set_defaults(handler=_run)


def launch(
    options: argparse.Namespace,
    command: list[str],
    variables: Mapping[str, str] | None = None,
    notes: Sequence[str] = (),
) -> int:
    """Run a job to its end, and return its exit status.

    The flags for settings beat `variables`. `notes` are told at the info level.
    """
    run_flags.check_size(options.num_proc)
    places = hosts.place(options.num_proc, slots_of(options))
    ssh = ssh_of(options)
    remote = hosts.remote_among(places)
    chosen = {"ROUNDEL_TRANSPORT": "tcp"} if options.tcp and remote else {}
    chosen |= {**(variables or {}), **settings_of(options)}
    environment.prepare(chosen)
    environment.name_job()
    mpi = _mpi(options, is_required=chosen.get("HOROVOD_CONTROLLER") == "mpi")
    printer = _printer(options)
    if options.verbose:
        _describe(places, chosen, mpi, command)
    if options.mpi_args and mpi is None:
        notes = [*notes, "the arguments for mpirun have no effect in a launch without MPI"]
    if options.verbose or environment.logs_info():
        for note in notes:
            tell(note)
    seating = Seating(places, options.is_for_torch)
    if not remote:
        return _launch_here(seating, command, mpi, printer)
    ways = {host: ssh if host in remote else None for host in places}
    return cluster.launch(seating, ways, command, mpi, printer)


def _run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise LaunchError("no program to run; try: roundel run -np 2 python train.py")
    variables = horovod_flags.variables(options)
    if elasticity := elastic_flags.read(options):
        return _launch_elastic(options, elasticity, command, variables)
    return launch(options, command, variables, horovod_flags.idle(options))


def _launch_elastic(
    options: argparse.Namespace,
    elasticity: elastic_flags.Elasticity,
    command: list[str],
    variables: Mapping[str, str],
) -> int:
    if variables.get("HOROVOD_CONTROLLER") == "mpi":
        raise LaunchError("an elastic job cannot use --mpi, since mpirun ends at the first death")
    slots = None if elasticity.discovery_script is not None else slots_of(options)
    size = min(max(options.num_proc, elasticity.fewest_ranks), elasticity.most_ranks)
    if slots and options.hosts is None and options.hostfile is None:
        slots = dict.fromkeys(slots, options.max_num_proc or size)
    if slots:
        hosts.place(size, slots)
    chosen = {"ROUNDEL_TRANSPORT": "tcp"} if options.tcp else {}
    chosen |= {**variables, **settings_of(options)}
    environment.prepare(chosen)
    environment.name_job()
    if slots and len(slots) == 1:  # No other host can ever join.
        os.environ.update(libraries.on_one_host(has_mpi=False), ROUNDEL_IFACE="lo")
    if options.verbose:
        _describe({}, chosen, None, command)
    job = ElasticJob(command, size, elasticity, slots, ssh_of(options), options.is_for_torch)
    return elastic_conductor.launch(job, _printer(options))


def _printer(options: argparse.Namespace) -> Printer:
    printer = Printer(shows_time=options.prefix_output_with_timestamp)
    if options.output_filename is not None:
        printer.copy_into(options.output_filename, options.num_proc)
    return printer


def _mpi(options: argparse.Namespace, is_required: bool) -> mpirun.Mpi | None:
    controller = os.environ.pop("HOROVOD_CONTROLLER", "").strip().lower()
    mpi = None if options.no_mpi or controller == "gloo" else mpirun.find(options.mpi_args or ())
    if mpi is None and is_required:
        raise LaunchError(
            "MPI was asked for, but the path has no mpirun that Roundel has a module for (see "
            "`roundel info`); --gloo launches without MPI"
        )
    return mpi


def _describe(
    places: Mapping[hosts.Host, list[int]],
    variables: Mapping[str, str],
    mpi: mpirun.Mpi | None,
    command: list[str],
) -> None:
    tell(f"this is job {os.environ['ROUNDEL_JOB']}")
    tell(f"starting {shlex.join(command)} {f'through {mpi.name}' if mpi else 'without MPI'}")
    for host, ranks in places.items():
        tell(f"{host} has ranks {ranks[0]} to {ranks[-1]}")
    for name, value in variables.items():
        tell(f"setting {name}={shlex.quote(value)}")


def _launch_here(
    seating: Seating, command: list[str], mpi: mpirun.Mpi | None, printer: Printer
) -> int:
    if shutil.which(command[0]) is None:
        raise LaunchError(f"cannot run {command[0]!r}: no such executable", 127)
    ranks = list(range(size := seating.size()))
    variables = os.environ | environment.thread_counts(usable_cores(), size)
    variables |= libraries.on_one_host(has_mpi=mpi is not None)
    if mpi is None:
        variables |= environment.meeting(size, secrets.token_hex(16))
    starter = mpi.command([mpirun.Node(LOOPBACK, size)]) if mpi else None
    here = next(iter(seating.places))  # It may be listed under several names.
    seating = dataclasses.replace(seating, places={here: ranks})
    seats = seating.variables(here, LOOPBACK, spare_port(), has_mpi=mpi is not None)
    name, for_mpirun = mpi.name if mpi else "", libraries.for_mpirun_on_one_host()
    share = Share(ranks, command, variables, starter, name, seats, for_mpirun)
    return local.launch(share, printer)
