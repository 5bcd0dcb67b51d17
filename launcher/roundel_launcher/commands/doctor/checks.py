"""Runs the checks in order. A host that is too broken for one is left out, and the rest go on."""

import argparse
import dataclasses
import os
import queue
import threading
from collections.abc import Callable, Mapping

from roundel._limits import MAX_RANKS
from roundel_launcher import backends
from roundel_launcher.agent import mpirun
from roundel_launcher.agent.facts import Facts
from roundel_launcher.agent.messages import GatherFacts
from roundel_launcher.backends.base import BackendOptions
from roundel_launcher.cli import run_flags
from roundel_launcher.commands.doctor import access, display, hardware, links, setup
from roundel_launcher.commands.doctor.findings import Check, Finding, Severity, skipped
from roundel_launcher.commands.doctor.network import NetworkCheck
from roundel_launcher.commands.doctor.session import Session, name_of
from roundel_launcher.commands.doctor.trial import Trial
from roundel_launcher.common import environment, hosts
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.interfaces import Address
from roundel_launcher.driver.output import Printer
from roundel_launcher.driver.pool import AgentPool

# The trial must not overwrite what the user's own job has written.
OUTPUT_VARIABLES = ("ROUNDEL_LOG_FILE", "ROUNDEL_LOG_LEVEL", "ROUNDEL_TIMELINE", "ROUNDEL_DUMP_DIR")


def examine(options: argparse.Namespace) -> int:
    slots, backend_options = _slots(options), run_flags.backend_options(options)
    os.environ.update(flags := run_flags.settings_of(options))
    bad_settings = setup.drop_bad_settings()
    for name in OUTPUT_VARIABLES:
        setup.unset(name)
    environment.prepare({name: flags[name] for name in flags if name in os.environ})
    show = None if options.json else display.show_check
    doctor = Doctor(slots, backend_options, options.timeout, show)
    doctor.run(bad_settings, may_use_mpi=not options.no_mpi)
    failing = ("error", "warning") if options.strict else ("error",)
    status = int(any(check.status in failing for check in doctor.checks))
    if options.json:
        display.show_json(doctor.checks, status, doctor.details())
    else:
        display.show_total(doctor.checks)
    return status


def _slots(options: argparse.Namespace) -> hosts.Slots:
    """The ranks of each host: as `roundel run` would place them, or without -np, all slots."""
    size = options.num_proc
    if size is not None:
        run_flags.check_size(size)
    offered = run_flags.slots_of(options)
    places = hosts.place(size or max(1, sum(offered.values())), offered)
    if len(places) > MAX_RANKS:
        raise LaunchError(f"there are {len(places)} hosts, but a job has at most {MAX_RANKS}")
    return {host: len(ranks) for host, ranks in places.items()}


class Doctor:
    def __init__(
        self,
        slots: hosts.Slots,
        backend_options: BackendOptions,
        timeout: float,
        show: Callable[[Check], None] | None,
    ) -> None:
        self.checks: list[Check] = []
        self._slots = slots
        self._backend_options = backend_options
        self._timeout = timeout
        self._show = show
        self._facts: dict[str, Facts] = {}
        self._routes: Mapping[str, Address] = {}
        self._links: list[dict[str, object]] = []
        # Hosts that would only make the trial fail, and so hide what it finds on the others.
        self._broken: set[str] = set()

    def run(self, bad_settings: list[Finding], may_use_mpi: bool) -> None:
        ranks = {name_of(host): count for host, count in self._slots.items()}
        backends.resolve(self._slots)
        with AgentPool(self._backend_options, Printer().open) as pool:
            session = Session(pool, self._slots, self._timeout)
            request = GatherFacts(environment.forwarded(), self._timeout)
            replies = session.ask("starting", dict.fromkeys(ranks, request))
            facts = self._facts = {host: r for host, r in replies.items() if isinstance(r, Facts)}
            self._add(access.check_access(len(ranks), session.losses, session.login_output))
            software = setup.check_software(facts, session.losses)
            self._add(software if facts or software.findings else _unexamined("software"))
            self._add(setup.check_settings(bad_settings, facts, ranks))
            if not facts:
                for name in ("mpi", "limits", "rdma", "gpu", "network", "allreduce", "links"):
                    self._add(_unexamined(name))
                return
            mpi = self._check_mpi(may_use_mpi)
            self._add(setup.check_limits(facts, ranks))
            self._add(hardware.check_rdma(facts))
            self._add(hardware.check_gpus(facts), hinders_trial=False)
            self._check_network(session)
        self._run_trial(mpi)

    def details(self) -> dict[str, object]:
        examined = {host: dataclasses.asdict(found) for host, found in self._facts.items()}
        for host, fields in examined.items():
            fields["route"] = (route := self._routes.get(host)) and dataclasses.asdict(route)
        everyone = {name: examined.get(name) for name in map(name_of, self._slots)}
        return {"hosts": everyone, "links": self._links}

    def _add(self, check: Check, hinders_trial: bool = True) -> None:
        self.checks.append(check)
        if hinders_trial:
            self._broken |= check.broken_hosts
        if self._show:
            self._show(check)

    def _check_mpi(self, may_use_mpi: bool) -> str:
        """Return the MPI that all hosts have, and that the launcher would use."""
        try:
            mpi = _find_mpi(self._timeout) if may_use_mpi else None
        except queue.Empty:
            problem = f"`mpirun --version` does not end in {self._timeout:g} s on this host"
            fix = "repair MPI, or use `roundel run --no-mpi`"
            self._add(Check("mpi", "", [Finding(Severity.ERROR, (), problem, fix)]))
            return ""
        if mpi is None:
            self._add(skipped("mpi", "jobs start without it"))
            return ""
        self._add(check := setup.check_mpi(self._facts, mpi.name), hinders_trial=False)
        return "" if check.broken_hosts else mpi.name

    def _check_network(self, session: Session) -> None:
        if len(self._facts) == 1:
            self._add(skipped("network", "only one host"))
            return
        network = NetworkCheck(session, self._facts)
        self._add(network.check())
        self._routes = network.routes

    def _run_trial(self, mpi: str) -> None:
        healthy = {host: n for host, n in self._slots.items() if name_of(host) not in self._broken}
        if not healthy:
            self._add(skipped("allreduce", "no host is fit for it"))
            self._add(skipped("links", "no host is fit for it"))
            return
        trial = Trial(healthy, self._backend_options, self._timeout)
        names = [name_of(host) for host in healthy]
        self._add(trial.check(mpi))
        if not trial.links:
            self._add(skipped("links", "only one host" if len(healthy) == 1 else "the job failed"))
            return
        self._add(links.check_links(trial.links, names))
        for link in trial.links:
            ends = {"sender": names[link.sender], "receiver": names[link.receiver]}
            self._links.append(link._asdict() | ends)


def _find_mpi(timeout: float) -> mpirun.Mpi | None:
    found: queue.SimpleQueue[mpirun.Mpi | None] = queue.SimpleQueue()
    threading.Thread(target=lambda: found.put(mpirun.find()), daemon=True).start()
    return found.get(timeout=timeout)


def _unexamined(name: str) -> Check:
    return skipped(name, "no host could be examined")
