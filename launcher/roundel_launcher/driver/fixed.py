"""Prepares a job on several hosts: checks them, finds their network, and gives each its share."""

import functools
import os
import secrets
from collections.abc import Mapping

from roundel_launcher.agent.mpirun import Mpi, Node
from roundel_launcher.agent.probe import Call, allowed_ports
from roundel_launcher.backends.process import Ssh
from roundel_launcher.common import environment
from roundel_launcher.common.channel import Message
from roundel_launcher.common.errors import Share
from roundel_launcher.common.hosts import Host
from roundel_launcher.common.interfaces import LOOPBACK, Address
from roundel_launcher.driver.crew import Crew
from roundel_launcher.driver.driver import Conductor
from roundel_launcher.driver.output import Printer
from roundel_launcher.driver.pool import Fleet
from roundel_launcher.driver.rank_variables import Seating
from roundel_launcher.network import libraries
from roundel_launcher.network import routes as network


def launch(
    seating: Seating,
    ways: Mapping[Host, Ssh | None],
    command: list[str],
    mpi: Mpi | None,
    printer: Printer,
) -> int:
    """`ways` has the ssh that leads to each host, if one is needed."""
    places = seating.places
    with Crew() as crew:
        fleet = Fleet(crew, printer)
        crew.connect(ways, fleet.open_sink)
        reports = crew.check(check_request(command, mpi))
        is_one_host = len(places) == 1
        routes = [[Address("lo", LOOPBACK, 8)]] if is_one_host else _find_routes(crew, reports)
        pairs = zip(routes, places.values(), strict=True)
        nodes = [Node(route[0].ip, len(ranks)) for route, ranks in pairs]
        common, starter = {}, None
        if mpi is None or not mpi.can_span(nodes):
            rendezvous = network.rendezvous(routes[0], reports[0]["port"])
            rendezvous = secrets.token_hex(16) if is_one_host else rendezvous
            common = environment.meeting(seating.size(), rendezvous)
        else:
            starter = mpi.command(nodes)
            fleet.expect_daemons(functools.partial(mpi.daemon, nodes))
        shares, name = [], mpi.name if mpi else ""
        for_mpirun = libraries.for_mpirun_on_one_host() if is_one_host else {}
        store = routes[0][0].ip, reports[0]["store_port"]
        for (host, ranks), report, route in zip(places.items(), reports, routes, strict=True):
            threads = environment.thread_counts(report["cores"], len(ranks))
            if is_one_host:
                chosen = libraries.on_one_host(starter is not None, report["configured"])
            else:
                chosen = libraries.across_hosts(route[0], report["configured"])
            variables = common | threads | chosen
            seats = seating.variables(host, *store, has_mpi=starter is not None)
            shares.append(Share(ranks, command, variables, starter, name, seats, for_mpirun))
        fleet.assign(shares)
        return Conductor(fleet).run()


def check_request(command: list[str], mpi: Mpi | None = None) -> Message:
    return {
        "environment": environment.forwarded(),
        "program": command[0],
        "mpi": mpi and mpi.name,
        "ports": allowed_ports(),
    }


def station_of(host: Host, report: Message) -> network.Station:
    addresses = [Address(*fields) for fields in report["addresses"]]
    return network.Station(str(host), addresses, report["port"], report["word"])


def _find_routes(crew: Crew, reports: list[Message]) -> list[list[Address]]:
    def caller(calls: list[list[Call]], grace: float) -> list[list[str]]:
        answers = crew.ask("call", [{"calls": own, "grace": grace} for own in calls])
        return [answer["problems"] for answer in answers]

    pairs = zip(crew.agents, reports, strict=True)
    stations = [station_of(agent.host, report) for agent, report in pairs]
    return network.find_routes(stations, os.environ.get("ROUNDEL_IFACE", ""), caller)
