"""Finds which interfaces reach which hosts, and whom to blame for calls that fail."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from roundel_launcher.agent.facts import Facts
from roundel_launcher.agent.probe import SECONDS_TO_ANSWER, Call, allowed_ports
from roundel_launcher.commands.doctor import access
from roundel_launcher.commands.doctor.findings import (
    Check,
    Finding,
    Severity,
    culprits_of,
    differences,
    error,
    named,
    note,
    split_advice,
    usual,
    warning,
)
from roundel_launcher.commands.doctor.session import Visit
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.interfaces import Address
from roundel_launcher.network import routes as network
from roundel_launcher.network.routes import Failure, Station

# Once a host has answered, its other addresses get this long. A lost SYN is sent again after 1 s.
GRACE_SECONDS = 1.5
# A host that has just answered a call needs less patience.
SECONDS_FOR_FULL_PACKET = 4.0
JUMBO_BYTES = 9216
STEP = "testing the network"
OPEN_PORTS = (
    "check its routes and its firewall; to open only some ports, name them with --ports "
    "here and in `roundel run`"
)


def _blame(failures: Iterable[Failure]) -> dict[int, list[Failure]]:
    return culprits_of(failures, lambda failure: (failure.callee, failure.caller))


class Reach:
    """`check` makes the calls. Hosts are numbered by their place among the stations."""

    def __init__(self, visit: Visit, facts: Mapping[str, Facts]) -> None:
        self.routes: dict[str, Address] = {}
        self._visit = visit
        self._facts = facts
        self._findings: list[Finding] = []
        self._stations: list[Station] = []
        self._candidates: list[list[Address]] = []

    def check(self) -> Check:
        everyone = self._open_stations()
        failures = self._call(self._candidates, SECONDS_TO_ANSWER)
        cut_off = _blame(self._at_best_address(failures))
        self._findings += [self._explain_cut(host, own) for host, own in cut_off.items()]
        failures = [f for f in failures if f.caller not in cut_off and f.callee not in cut_off]
        self._findings += self._partial_networks(failures, set(cut_off))
        self._choose_routes(failures, set(cut_off))
        self._findings += self._duplicates(everyone)
        self._compare_mtus()
        self._send_full_packets()
        for host, loss in self._visit.losses.items():
            self._findings += [access.explain(host, loss)] if host in self._facts else []
        return Check("network", self._summary(), self._findings)

    def _open_stations(self) -> list[Station]:
        request = {"ports": allowed_ports(), "has_callers": len(self._facts) > 1}
        requests = dict.fromkeys(self._facts, request)
        everyone = []
        for host, answer in self._visit.ask("listen", STEP, requests).items():
            if "problem" in answer:
                self._findings.append(error(host, *split_advice(answer["problem"], OPEN_PORTS)))
            else:
                addresses = [Address(*fields) for fields in answer["addresses"]]
                everyone.append(Station(host, addresses, answer["port"], answer["word"]))
        wish = os.environ.get("ROUNDEL_IFACE", "")
        for station in everyone:
            try:
                self._candidates.append(network.candidates_of(station, everyone, wish))
                self._stations.append(station)
            except LaunchError:
                self._findings.append(self._explain_no_address(station, wish))
        return everyone

    def _explain_no_address(self, station: Station, wish: str) -> Finding:
        interfaces = named(address.interface for address in station.addresses)
        problem = f"none of its interfaces ({interfaces}) has an address of its own"
        fix = "give it one that no other host has"
        if wish:
            problem += f" that ROUNDEL_IFACE={wish} allows"
            fix = "correct ROUNDEL_IFACE, or bring that interface up"
        return error(station.name, problem, fix + self._down(station.name))

    def _call(self, candidates: list[list[Address]], patience: float) -> list[Failure]:
        """A host without candidates takes no part."""
        places = [at for at, own in enumerate(candidates) if own]
        stations = [self._stations[at] for at in places]
        names = [station.name for station in stations]

        def caller(calls: list[list[Call]], grace: float) -> list[list[str]]:
            limits = {"grace": grace, "patience": min(patience, self._visit.timeout / 2)}
            requests = {
                name: {"calls": own, **limits} for name, own in zip(names, calls, strict=True)
            }
            answers = self._visit.ask("call", STEP, requests)
            return [
                answers[name]["problems"] if name in answers else [""] * len(own)
                for name, own in zip(names, calls, strict=True)
            ]

        offered = [candidates[at] for at in places]
        return [
            failure._replace(caller=places[failure.caller], callee=places[failure.callee])
            for failure in network.try_addresses(stations, offered, caller, GRACE_SECONDS)
            if names[failure.callee] not in self._visit.losses
        ]

    def _at_best_address(self, failures: Sequence[Failure]) -> list[Failure]:
        """The launcher needs one address of each host that works for all the others."""
        counts = Counter((f.callee, f.address) for f in failures)
        best = [min(own, key=lambda a: counts[to, a]) for to, own in enumerate(self._candidates)]
        return [f for f in failures if f.address == best[f.callee]]

    def _explain_cut(self, host: int, failures: Sequence[Failure]) -> Finding:
        parts = []
        if incoming := [f for f in failures if f.callee == host]:
            callers, first = self._named(f.caller for f in incoming), incoming[0]
            parts.append(f"{callers} cannot connect to it at {first.address} ({first.problem})")
        if outgoing := [f for f in failures if f.caller == host]:
            callees = self._named(f.callee for f in outgoing)
            parts.append(f"it cannot connect to {callees} ({outgoing[0].problem})")
        name = self._stations[host].name
        return error(name, ", and ".join(parts), OPEN_PORTS + self._down(name))

    def _partial_networks(self, failures: list[Failure], cut_off: set[int]) -> Iterator[Finding]:
        """Subnets that a job can do without, though it may be slower for it."""
        members: dict[object, dict[int, Address]] = {f.address.subnet: {} for f in failures}
        for host, addresses in enumerate(self._candidates):
            for address in addresses if host not in cut_off else ():
                members.get(address.subnet, {})[host] = address
        for subnet, own in members.items():
            culprits = _blame(f for f in failures if f.address.subnet == subnet)
            if len(joined := own.keys() - culprits.keys()) < 2:
                for host, address in own.items():
                    problem = f"{address.interface} does not reach all hosts, so jobs avoid it"
                    fix = "if it is meant for them, check its cables, VLAN and firewall"
                    yield note(self._stations[host].name, problem, fix)
                continue
            for name in (self._stations[host].name for host in culprits):
                problem = f"it is cut off from {subnet}, which joins {self._named(joined)}"
                fix = "for jobs to use that network, check its interface, address and cable"
                yield warning(name, problem, fix + self._down(name))

    def _choose_routes(self, failures: Sequence[Failure], cut_off: set[int]) -> None:
        failed = {(f.callee, f.address) for f in failures}
        working = {
            self._stations[host].name: [a for a in own if (host, a) not in failed]
            for host, own in enumerate(self._candidates)
            if host not in cut_off
        }
        if working:
            ordered = network.common_subnet_first(list(working.values()))
            self.routes = {name: own[0] for name, own in zip(working, ordered, strict=True)}

    def _duplicates(self, everyone: Sequence[Station]) -> Iterator[Finding]:
        holders: dict[str, dict[str, Address]] = {}
        for station in everyone:
            for address in station.addresses:
                holders.setdefault(address.ip, {})[station.name] = address
        used = {route.subnet for route in self.routes.values()}
        for ip, own in holders.items():
            address = next(iter(own.values()))
            machines = {self._facts[host].identity or host for host in own}
            if len(machines) < 2 or address.subnet.is_loopback:
                continue
            if address.subnet in used:
                problem = f"each has the address {ip}, in the subnet that jobs use"
                yield Finding(Severity.WARNING, tuple(own), problem, "give each its own address")
            else:
                problem = f"each has {address}, which `roundel run` avoids but a plain mpirun tries"
                subnets = ",".join(sorted(map(str, used))[:3]) or "SUBNET"
                fix = f"for mpirun, set OMPI_MCA_btl_tcp_if_include={subnets}"
                yield Finding(Severity.NOTE, tuple(own), problem, fix)

    def _mtus(self) -> dict[str, str]:
        known = {h: self._facts[h].mtus.get(route.interface) for h, route in self.routes.items()}
        return {host: str(mtu) for host, mtu in known.items() if mtu}

    def _compare_mtus(self) -> None:
        fix = "give all hosts the same one, with `ip link set INTERFACE mtu BYTES`"
        self._findings += differences("the MTU", self._mtus(), fix)

    def _send_full_packets(self) -> None:
        """A switch with a smaller MTU than its hosts' lets small messages pass, and stops a job."""
        self._visit.ask("pad", STEP, {host: {"padding": JUMBO_BYTES} for host in self.routes})
        chosen = [[self.routes[s.name]] if s.name in self.routes else [] for s in self._stations]
        for host, own in _blame(self._call(chosen, SECONDS_FOR_FULL_PACKET)).items():
            name = self._stations[host].name
            peers = self._named({f.caller + f.callee - host for f in own})
            problem = f"small packets pass between it and {peers}, but full ones are lost"
            interface = self.routes[name].interface
            fix = f"raise the MTU of the switch's port, or lower that of {interface} on all hosts"
            self._findings.append(error(name, problem, fix))

    def _summary(self) -> str:
        interfaces = named(route.interface for route in self.routes.values())
        subnets = {route.subnet for route in self.routes.values()}
        where = str(*subnets) if len(subnets) == 1 else f"{len(subnets)} subnets"
        mtu = usual(self._mtus().values())
        return f"all hosts connect through {interfaces} in {where}" + f", MTU {mtu}" * bool(mtu)

    def _down(self, host: str) -> str:
        down = self._facts[host].interfaces_down
        return f" (down there: {named(down)})" if down else ""

    def _named(self, hosts: Iterable[int]) -> str:
        return named(self._stations[host].name for host in hosts)
