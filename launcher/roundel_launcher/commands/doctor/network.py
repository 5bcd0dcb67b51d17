"""Finds which interfaces reach which hosts, and which host is at fault when a connection fails."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from roundel_launcher.agent import messages as m
from roundel_launcher.agent.facts import Facts
from roundel_launcher.agent.probe import PROBE_TIMEOUT, allowed_ports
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
from roundel_launcher.commands.doctor.session import Session
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.interfaces import Address, iface
from roundel_launcher.network import routes as network
from roundel_launcher.network.routes import Failure

# Once a host has answered, its other addresses get this long. A lost SYN is sent again after 1 s.
GRACE_SECONDS = 1.5
# It is shorter than PROBE_TIMEOUT, since these hosts have just answered a probe.
FULL_PACKET_TIMEOUT = 4.0
JUMBO_BYTES = 9216
STEP = "testing the network"
OPEN_PORTS = (
    "check its routes and its firewall; to open only some ports, name them with --ports "
    "here and in `roundel run`"
)


def _blame(failures: Iterable[Failure]) -> dict[int, list[Failure]]:
    return culprits_of(failures, lambda failure: (failure.target, failure.source))


class NetworkCheck:
    """Hosts are numbered by their index among the endpoints."""

    def __init__(self, session: Session, facts: Mapping[str, Facts]) -> None:
        self.routes: dict[str, Address] = {}
        self._session = session
        self._facts = facts
        self._findings: list[Finding] = []
        self._endpoints: list[m.Endpoint] = []
        self._candidates: list[list[Address]] = []

    def check(self) -> Check:
        everyone = self._listen()
        failures = self._probe(self._candidates, PROBE_TIMEOUT)
        cut_off = _blame(self._at_best_address(failures))
        self._findings += [self._explain_cut(host, own) for host, own in cut_off.items()]
        failures = [f for f in failures if f.source not in cut_off and f.target not in cut_off]
        self._findings += self._partial_networks(failures, set(cut_off))
        self._choose_routes(failures, set(cut_off))
        self._findings += self._duplicates(everyone)
        self._compare_mtus()
        self._send_full_packets()
        for host, loss in self._session.losses.items():
            self._findings += [access.explain(host, loss)] if host in self._facts else []
        return Check("network", self._summary(), self._findings)

    def _listen(self) -> list[m.Endpoint]:
        everyone = []
        requests = dict.fromkeys(self._facts, m.Listen(allowed_ports()))
        for host, reply in self._session.ask(STEP, requests).items():
            if isinstance(reply, m.Rejected):
                self._findings.append(error(host, *split_advice(reply.text, OPEN_PORTS)))
            elif isinstance(reply, m.Endpoint):
                everyone.append(dataclasses.replace(reply, name=host))
        allowed = iface()
        for endpoint in everyone:
            try:
                self._candidates.append(network.candidates_of(endpoint, everyone, allowed))
                self._endpoints.append(endpoint)
            except LaunchError:
                self._findings.append(self._explain_no_address(endpoint, allowed))
        return everyone

    def _explain_no_address(self, endpoint: m.Endpoint, allowed: str) -> Finding:
        interfaces = named(address.interface for address in endpoint.addresses)
        problem = f"none of its interfaces ({interfaces}) has an address of its own"
        fix = "give it one that no other host has"
        if allowed:
            problem += f" that ROUNDEL_IFACE={allowed} allows"
            fix = "correct ROUNDEL_IFACE, or bring that interface up"
        return error(endpoint.name, problem, fix + self._down(endpoint.name))

    def _probe(self, candidates: list[list[Address]], timeout: float) -> list[Failure]:
        """A host without candidates takes no part."""
        indices = [at for at, own in enumerate(candidates) if own]
        endpoints = [self._endpoints[at] for at in indices]
        names = [endpoint.name for endpoint in endpoints]

        timeout = min(timeout, self._session.timeout / 2)

        def prober(targets: list[list[m.Target]], grace: float) -> list[list[str]]:
            probes = {
                n: m.Probe(own, grace, timeout) for n, own in zip(names, targets, strict=True)
            }
            return network.problems_of(probes, self._session.ask(STEP, probes))

        offered = [candidates[at] for at in indices]
        return [
            failure._replace(source=indices[failure.source], target=indices[failure.target])
            for failure in network.try_addresses(endpoints, offered, prober, GRACE_SECONDS)
            if names[failure.target] not in self._session.losses
        ]

    def _at_best_address(self, failures: Sequence[Failure]) -> list[Failure]:
        """The launcher needs one address of each host that works for all the others."""
        counts = Counter((f.target, f.address) for f in failures)
        best = [min(own, key=lambda a: counts[to, a]) for to, own in enumerate(self._candidates)]
        return [f for f in failures if f.address == best[f.target]]

    def _explain_cut(self, host: int, failures: Sequence[Failure]) -> Finding:
        parts = []
        if incoming := [f for f in failures if f.target == host]:
            sources, first = self._named(f.source for f in incoming), incoming[0]
            parts.append(f"{sources} cannot connect to it at {first.address} ({first.problem})")
        if outgoing := [f for f in failures if f.source == host]:
            targets = self._named(f.target for f in outgoing)
            parts.append(f"it cannot connect to {targets} ({outgoing[0].problem})")
        name = self._endpoints[host].name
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
                    yield note(self._endpoints[host].name, problem, fix)
                continue
            for name in (self._endpoints[host].name for host in culprits):
                problem = f"it is cut off from {subnet}, which joins {self._named(joined)}"
                fix = "for jobs to use that network, check its interface, address and cable"
                yield warning(name, problem, fix + self._down(name))

    def _choose_routes(self, failures: Sequence[Failure], cut_off: set[int]) -> None:
        failed = {(f.target, f.address) for f in failures}
        working = {
            self._endpoints[host].name: [a for a in own if (host, a) not in failed]
            for host, own in enumerate(self._candidates)
            if host not in cut_off
        }
        if working:
            ordered = network.common_subnet_first(list(working.values()))
            self.routes = {name: own[0] for name, own in zip(working, ordered, strict=True)}

    def _duplicates(self, everyone: Sequence[m.Endpoint]) -> Iterator[Finding]:
        holders: dict[str, dict[str, Address]] = {}
        for endpoint in everyone:
            for address in endpoint.addresses:
                holders.setdefault(address.ip, {})[endpoint.name] = address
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
        request = m.Listen(allowed_ports(), padding=JUMBO_BYTES)
        self._session.ask(STEP, dict.fromkeys(self.routes, request))
        chosen = [[self.routes[s.name]] if s.name in self.routes else [] for s in self._endpoints]
        for host, own in _blame(self._probe(chosen, FULL_PACKET_TIMEOUT)).items():
            name = self._endpoints[host].name
            peers = self._named({f.source + f.target - host for f in own})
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
        return named(self._endpoints[host].name for host in hosts)
