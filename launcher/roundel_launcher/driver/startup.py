"""Prepares the only generation of a fixed job: checks the hosts, and finds their network."""

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

from roundel_launcher.agent import messages as m
from roundel_launcher.agent.mpirun import Node
from roundel_launcher.agent.probe import PROBE_TIMEOUT, allowed_ports
from roundel_launcher.common import environment, hosts
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.hosts import Host
from roundel_launcher.common.interfaces import LOOPBACK, Address, iface
from roundel_launcher.driver.placement import Placement
from roundel_launcher.driver.pool import AgentPool
from roundel_launcher.driver.spec import JobSpec
from roundel_launcher.network import libraries, routes

Reply = TypeVar("Reply", bound=m.Reply)


def check_request(job: JobSpec, is_public: bool) -> m.CheckHost:
    if job.backend_options.in_process:  # That agent has our environment and our MPI already.
        return m.CheckHost(job.command[0])
    mpi, listen = job.mpi.name if job.mpi else "", m.Listen(allowed_ports(), is_public)
    return m.CheckHost(job.command[0], environment.forwarded(), mpi, listen)


def endpoint_of(host: Host, report: m.HostReport) -> m.Endpoint:
    assert report.endpoint
    return dataclasses.replace(report.endpoint, name=str(host))


def prepare(job: JobSpec, pool: AgentPool) -> tuple[dict[Host, m.WorkerSpec], list[Node]]:
    """Returns each host's spec, and the nodes that mpirun is given. Without MPI there are none."""
    placement = Placement(hosts.place(job.size, job.slots), job.sets_torchrun_variables)
    first, is_one_host = next(iter(placement.ranks)), len(placement.ranks) == 1
    for host in placement.ranks:
        pool.connect(host)
    request = check_request(job, is_public=not is_one_host)
    reports = _ask_all(job, pool, dict.fromkeys(placement.ranks, request), m.HostReport)
    addresses, url = {first: [Address("lo", LOOPBACK, 8)]}, ""
    if not is_one_host:
        addresses = _find_routes(job, pool, reports)
        url = routes.rendezvous_url(addresses[first], endpoint_of(first, reports[first]).port)

    nodes = [Node(addresses[host][0].ip, len(ranks)) for host, ranks in placement.ranks.items()]
    common = m.WorkerSpec(job.command)
    if job.mpi and job.mpi.can_span(nodes):
        common.mpi, common.mpirun = job.mpi.name, job.mpi.command(nodes)
        common.mpirun_environment = libraries.for_mpirun_on_one_host() if is_one_host else {}
    else:
        common.environment, nodes = environment.rendezvous(job.size, url), []

    specs, master = {}, (addresses[first][0].ip, reports[first].store_port)
    for host, ranks in placement.ranks.items():
        variables = common.environment | environment.thread_counts(reports[host].cores, len(ranks))
        if is_one_host:
            variables |= libraries.on_one_host(bool(nodes), reports[host].configured)
        else:
            variables |= libraries.across_hosts(addresses[host][0], reports[host].configured)
        per_rank = placement.variables(host, *master, has_mpi=bool(nodes))
        specs[host] = dataclasses.replace(
            common, environment=variables, ranks=ranks, rank_environments=per_rank
        )
    return specs, nodes


def _find_routes(
    job: JobSpec, pool: AgentPool, reports: Mapping[Host, m.HostReport]
) -> dict[Host, list[Address]]:
    def prober(targets: list[list[m.Target]], grace: float) -> list[list[str]]:
        probes = (m.Probe(own, grace, PROBE_TIMEOUT) for own in targets)
        results = _ask_all(job, pool, dict(zip(reports, probes, strict=True)), m.ProbeResult)
        return [result.problems for result in results.values()]

    endpoints = [endpoint_of(host, report) for host, report in reports.items()]
    return dict(zip(reports, routes.find_routes(endpoints, iface(), prober), strict=True))


def _ask_all(
    job: JobSpec, pool: AgentPool, requests: Mapping[Host, m.Request], expected: type[Reply]
) -> dict[Host, Reply]:
    """A reply from each host, or an error that names every host with a problem."""
    is_local = job.backend_options.in_process
    replies = pool.ask(requests, pool.start_timeout)
    if errors := {host: r for host, r in replies.items() if isinstance(r, m.HostError)}:
        lines = [e.text if is_local else f"{host}: {e.text}" for host, e in errors.items()]
        raise LaunchError("\nroundel: ".join(lines), min(e.status for e in errors.values()))
    return {host: reply for host, reply in replies.items() if isinstance(reply, expected)}
