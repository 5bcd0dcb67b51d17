"""`roundel run`: turns the command line into a `JobSpec`, and runs it."""

import argparse
import dataclasses
import os
import shlex
from collections.abc import Mapping, Sequence

from roundel_launcher import backends
from roundel_launcher.agent import mpirun, network_config
from roundel_launcher.cli import elastic_flags, horovod_flags, run_flags
from roundel_launcher.common import environment, hosts
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.text import log
from roundel_launcher.driver.driver import Driver
from roundel_launcher.driver.no_kill import NoKillDriver
from roundel_launcher.driver.output import Printer
from roundel_launcher.driver.spec import ElasticSpec, JobSpec
from roundel_launcher.network import libraries


def define(parser: argparse.ArgumentParser) -> None:
    run_flags.define(parser)
    parser.set_defaults(handler=_run)


def _run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise LaunchError("no program to run; try: roundel run -np 2 python train.py")
    variables, elastic = horovod_flags.variables(options), elastic_flags.read(options)
    return launch(options, command, variables, horovod_flags.notes(options), elastic)


def launch(
    options: argparse.Namespace,
    command: list[str],
    variables: Mapping[str, str] | None = None,
    notes: Sequence[str] = (),
    elastic: ElasticSpec | None = None,
) -> int:
    """Run a job to its end, and return its exit status.

    The flags for settings override `variables`. `notes` are logged at the info level.
    """
    run_flags.check_size(options.num_proc)
    variables = {**(variables or {}), **run_flags.settings_of(options)}
    is_mpi_required = variables.get("HOROVOD_CONTROLLER") == "mpi"
    if elastic and is_mpi_required:
        raise LaunchError("an elastic job cannot use --mpi, since mpirun ends at the first death")
    if options.no_kill and is_mpi_required:
        raise LaunchError("--no-kill cannot go with --mpi, since mpirun ends at the first death")
    if options.no_kill and elastic:
        raise LaunchError("--no-kill is for fixed jobs; an elastic job goes on without it")
    size, slots = _size_and_slots(options, elastic)
    ranks = hosts.place(size, slots) if slots else {}
    # Elastic workers need an agent that outlives the launcher, to have them write their commit.
    in_process = not elastic and all(b.name == "local" for b in backends.resolve(ranks))
    backend_options = dataclasses.replace(run_flags.backend_options(options), in_process=in_process)

    if options.tcp and not in_process:
        variables.setdefault("ROUNDEL_TRANSPORT", "tcp")
    environment.prepare(variables)
    environment.set_job_id()
    if elastic and len(slots) == 1:  # No other host can ever join.
        configured = network_config.configured_variables()
        os.environ.update(libraries.on_one_host(False, configured), ROUNDEL_IFACE="lo")
    mpi = None if elastic else _find_mpi(options, is_mpi_required)

    printer = Printer(shows_time=options.prefix_output_with_timestamp)
    if options.output_filename is not None:
        printer.copy_into(options.output_filename, options.num_proc)
    if options.verbose:
        _describe({} if elastic else ranks, variables, mpi, command)
    if options.mpi_args and mpi is None:
        notes = [*notes, "the arguments for mpirun have no effect in a launch without MPI"]
    if options.verbose or environment.logs_info():
        for note in notes:
            log(note)

    if in_process:  # This host may be listed under several names.
        slots = {next(iter(ranks)): size}
    job = JobSpec(
        command,
        size,
        slots,
        backend_options,
        mpi,
        elastic,
        options.is_for_torch,
        environment.serves_torch_distributed(),
    )
    if elastic:
        from roundel_launcher.driver.elastic.driver import ElasticDriver  # Others start sooner.

        return ElasticDriver(job, printer).run()
    return (NoKillDriver if options.no_kill else Driver)(job, printer).run()


def _size_and_slots(
    options: argparse.Namespace, elastic: ElasticSpec | None
) -> tuple[int, hosts.Slots]:
    if elastic is None:
        return options.num_proc, run_flags.slots_of(options)
    size = min(max(options.num_proc, elastic.min_ranks), elastic.max_ranks)
    slots = {} if elastic.discovery_script else run_flags.slots_of(options)
    if options.hosts is None and options.hostfile is None:
        slots = dict.fromkeys(slots, options.max_num_proc or size)
    return size, slots


def _find_mpi(options: argparse.Namespace, is_required: bool) -> mpirun.Mpi | None:
    controller = os.environ.pop("HOROVOD_CONTROLLER", "").strip().lower()
    is_unwanted = options.no_mpi or options.no_kill or controller == "gloo"
    mpi = None if is_unwanted else mpirun.find(options.mpi_args or ())
    if mpi is None and is_required:
        raise LaunchError(
            "MPI was asked for, but the path has no mpirun that Roundel has a module for (see "
            "`roundel info`); --gloo launches without MPI"
        )
    return mpi


def _describe(
    ranks: Mapping[hosts.Host, list[int]],
    variables: Mapping[str, str],
    mpi: mpirun.Mpi | None,
    command: list[str],
) -> None:
    log(f"this is job {os.environ['ROUNDEL_JOB']}")
    log(f"starting {shlex.join(command)} {f'through {mpi.name}' if mpi else 'without MPI'}")
    for host, own in ranks.items():
        log(f"{host} has ranks {own[0]} to {own[-1]}")
    for name, value in variables.items():
        log(f"setting {name}={shlex.quote(value)}")
