"""Finds the addresses at which the hosts really reach each other."""

import errno
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from roundel_launcher.agent.messages import Endpoint, Message, Probe, ProbeResult, Target
from roundel_launcher.agent.probe import NO_ANSWER_YET, PROBE_TIMEOUT
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.interfaces import Address, preference

# In a larger job, each host probes only this many of the hosts after it.
MAX_PEERS = 15
# A NIC that leads nowhere takes seconds to fail. So once a host has answered at one address, its
# others get little time, unless that leaves some host with no address.
GRACE_SECONDS = (0.2, PROBE_TIMEOUT)

# Sends each host a `Probe` with its targets and the given grace, and returns their problems.
Prober = Callable[[list[list[Target]], float], list[list[str]]]
Key = TypeVar("Key")


class Failure(NamedTuple):
    """A connection that failed. The hosts are indices into the list of endpoints."""

    source: int
    target: int
    address: Address
    problem: str


def find_routes(endpoints: Sequence[Endpoint], iface: str, prober: Prober) -> list[list[Address]]:
    """Each host's working addresses. The first ones lie in one subnet, if any joins all hosts."""
    candidates = [candidates_of(endpoint, endpoints, iface) for endpoint in endpoints]
    for grace in GRACE_SECONDS:
        failures = {
            (to, address): f"from {endpoints[source].name}: {problem}"
            for source, to, address, problem in try_addresses(endpoints, candidates, prober, grace)
        }
        working = [[a for a in own if (to, a) not in failures] for to, own in enumerate(candidates)]
        if all(working):
            return common_subnet_first(working)
        if not any(failure.endswith(NO_ANSWER_YET) for failure in failures.values()):
            break
    to = working.index([])
    tried = "".join(f"\n  {address}, {failures[to, address]}" for address in candidates[to])
    raise LaunchError(
        f"the other hosts cannot connect to {endpoints[to].name} at port {endpoints[to].port}:"
        f"{tried}\nIf a firewall is in the way, open a range of ports and name it with --ports."
    )


def try_addresses(
    endpoints: Sequence[Endpoint], candidates: list[list[Address]], prober: Prober, grace: float
) -> list[Failure]:
    """Have each host connect to the others at their candidate addresses."""
    count, tests = len(endpoints), []
    for source in range(count):
        peers = [(source + step) % count for step in range(1, min(count, MAX_PEERS + 1))]
        tests.append([(to, address) for to in peers for address in candidates[to]])
    targets = [
        [Target(a.ip, endpoints[to].port, endpoints[to].token) for to, a in own] for own in tests
    ]
    answers = prober(targets, grace)
    # A host may have been probed before it read its `Listen`. Now that it has answered, it listens.
    if any(os.strerror(errno.ECONNREFUSED) in problems for problems in answers):
        answers = prober(targets, grace)
    return [
        Failure(source, to, address, problem)
        for source, (own, problems) in enumerate(zip(tests, answers, strict=True))
        for (to, address), problem in zip(own, problems, strict=True)
        if problem
    ]


def problems_of(probes: Mapping[Key, Probe], replies: Mapping[Key, Message]) -> list[list[str]]:
    """A host that did not reply reports no problem. The others will report that it is down."""
    found = {key: r.problems for key, r in replies.items() if isinstance(r, ProbeResult)}
    return [found.get(key, [""] * len(probe.targets)) for key, probe in probes.items()]


def rendezvous_url(route: Sequence[Address], port: int) -> str:
    ips = ",".join(f"[{a.ip}]" if ":" in a.ip else a.ip for a in route)
    return f"tcp://{ips}:{port}"


def candidates_of(endpoint: Endpoint, endpoints: Sequence[Endpoint], iface: str) -> list[Address]:
    """The best first: in the order of ROUNDEL_IFACE, then by speed, then IPv4 before IPv6."""
    # A connection to an address that both hosts have, as with docker0, never leaves the machine.
    machines = [other for other in endpoints if other.addresses != endpoint.addresses]
    shared = {address.ip for other in machines for address in other.addresses}
    own = [address for address in endpoint.addresses if address.ip not in shared]
    order = {address: at for address in own if (at := preference(address, iface)) is not None}
    if not order:
        allowed = f" that ROUNDEL_IFACE={iface} allows" if iface else ""
        has = ", ".join(
            f"{a}{' (on other hosts too)' * (a.ip in shared)}" for a in endpoint.addresses
        )
        raise LaunchError(f"{endpoint.name} has no address of its own{allowed}; it has {has}")
    return sorted(
        order, key=lambda a: (order[a], a.subnet.is_loopback, -a.megabits, a.subnet.version)
    )


def common_subnet_first(working: list[list[Address]]) -> list[list[Address]]:
    subnets = [{address.subnet for address in own} for own in working]
    best = next((a.subnet for a in working[0] if all(a.subnet in own for own in subnets)), None)
    return [sorted(own, key=lambda address: address.subnet != best) for own in working]
