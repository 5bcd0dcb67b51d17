"""Finds the addresses at which the hosts really reach each other."""

import errno
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from roundel_launcher.agent.probe import NO_ANSWER_YET, SECONDS_TO_ANSWER, Call
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.interfaces import Address, preference

# In a larger job, each host tests only so many of the next ones.
MOST_CALLED = 15
# A NIC that leads nowhere takes seconds to say so, which every launch would pay.
GRACE_SECONDS = 0.2

# Has each host make its calls with the given grace, and returns their problems.
Caller = Callable[[list[list[Call]], float], list[list[str]]]


@dataclass(frozen=True)
class Station:
    """A host that is waiting for calls."""

    name: str
    addresses: list[Address]
    port: int
    word: str


class Failure(NamedTuple):
    """A call that did not get through, between two places in the list of stations."""

    caller: int
    callee: int
    address: Address
    problem: str


def find_routes(stations: Sequence[Station], wish: str, caller: Caller) -> list[list[Address]]:
    """Each host's working addresses. The first ones lie in one subnet, if any joins all hosts."""
    candidates = [candidates_of(station, stations, wish) for station in stations]
    for grace in (GRACE_SECONDS, SECONDS_TO_ANSWER):
        failures = {
            (to, address): f"from {stations[at].name}: {problem}"
            for at, to, address, problem in try_addresses(stations, candidates, caller, grace)
        }
        working = [[a for a in own if (to, a) not in failures] for to, own in enumerate(candidates)]
        if all(working):
            return common_subnet_first(working)
        if not any(failure.endswith(NO_ANSWER_YET) for failure in failures.values()):
            break
    to = working.index([])
    tried = "".join(f"\n  {address}, {failures[to, address]}" for address in candidates[to])
    raise LaunchError(
        f"the other hosts cannot connect to {stations[to].name} at port {stations[to].port}:{tried}"
        "\nIf a firewall is in the way, open a range of ports and name it with --ports."
    )


def try_addresses(
    stations: Sequence[Station], candidates: list[list[Address]], caller: Caller, grace: float
) -> list[Failure]:
    """Have each host call the others at their candidates."""
    tests = [_tests_by(at, stations, candidates) for at in range(len(stations))]
    calls = [[Call(a.ip, stations[to].port, stations[to].word) for to, a in own] for own in tests]
    answers = caller(calls, grace)
    # A host may have been called before it read the order to listen. Its answer shows that it has.
    if any(os.strerror(errno.ECONNREFUSED) in problems for problems in answers):
        answers = caller(calls, grace)
    return [
        Failure(at, to, address, problem)
        for at, (own, problems) in enumerate(zip(tests, answers, strict=True))
        for (to, address), problem in zip(own, problems, strict=True)
        if problem
    ]


def rendezvous(route: Sequence[Address], port: int) -> str:
    ips = ",".join(f"[{a.ip}]" if ":" in a.ip else a.ip for a in route)
    return f"tcp://{ips}:{port}"


def candidates_of(station: Station, stations: Sequence[Station], wish: str) -> list[Address]:
    """The best first: by the user's wish, then speed, then IPv4 before IPv6."""
    # A call to an address that the caller has too, as with docker0, would stay on its own machine.
    machines = [other for other in stations if other.addresses != station.addresses]
    shared = {address.ip for other in machines for address in other.addresses}
    own = [address for address in station.addresses if address.ip not in shared]
    places = {address: at for address in own if (at := preference(address, wish)) is not None}
    if not places:
        allowed = f" that ROUNDEL_IFACE={wish} allows" if wish else ""
        has = ", ".join(
            f"{a}{' (on other hosts too)' * (a.ip in shared)}" for a in station.addresses
        )
        raise LaunchError(f"{station.name} has no address of its own{allowed}; it has {has}")
    return sorted(
        places, key=lambda a: (places[a], a.subnet.is_loopback, -a.megabits, a.subnet.version)
    )


def common_subnet_first(working: list[list[Address]]) -> list[list[Address]]:
    subnets = [{address.subnet for address in own} for own in working]
    best = next((a.subnet for a in working[0] if all(a.subnet in own for own in subnets)), None)
    return [sorted(own, key=lambda address: address.subnet != best) for own in working]


def _tests_by(
    at: int, stations: Sequence[Station], candidates: list[list[Address]]
) -> list[tuple[int, Address]]:
    steps = range(1, min(len(stations), MOST_CALLED + 1))
    called = [(at + step) % len(stations) for step in steps]
    return [(to, address) for to in called for address in candidates[to]]
