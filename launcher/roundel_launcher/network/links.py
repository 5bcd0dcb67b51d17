"""Tests the links between hosts, and chooses who has to go when some are cut."""

import collections
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from roundel_launcher.agent.probe import NO_ANSWER_YET, SECONDS_TO_ANSWER
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.hosts import Host
from roundel_launcher.common.interfaces import Address
from roundel_launcher.network import routes as network


class Cut(NamedTuple):
    """The callee is the caller itself if that has no address at which it could be called."""

    caller: Host
    callee: Host
    problem: str


def survey(
    stations: Mapping[Host, network.Station], wish: str, caller: network.Caller
) -> tuple[dict[Host, list[Address]], list[Cut]]:
    """Each host's working addresses, and the links that none of them serves."""
    hosts, everyone = list(stations), list(stations.values())
    candidates: list[list[Address]] = []
    for host, station in reversed(list(stations.items())):  # Of two at fault, the newer is named.
        try:
            candidates.insert(0, network.candidates_of(station, everyone, wish))
        except LaunchError as error:
            return {}, [Cut(host, host, str(error))]
    for grace in (network.GRACE_SECONDS, SECONDS_TO_ANSWER):
        failures = network.try_addresses(everyone, candidates, caller, grace)
        counts = collections.Counter((f.caller, f.callee) for f in failures)
        cut = {pair for pair, count in counts.items() if count == len(candidates[pair[1]])}
        failed = {(f.callee, f.address) for f in failures if (f.caller, f.callee) not in cut}
        working = [[a for a in own if (to, a) not in failed] for to, own in enumerate(candidates)]
        if all(working) or not any(f.problem == NO_ANSWER_YET for f in failures):
            break
    # Where no one address serves all callers, ranks try them all.
    routes = network.common_subnet_first([w or c for w, c in zip(working, candidates, strict=True)])
    cuts = [
        Cut(hosts[at], hosts[to], f"{address.ip}: {problem}")
        for at, to, address, problem in failures
        if (at, to) in cut and address == candidates[to][0]
    ]
    return dict(zip(hosts, routes, strict=True)), cuts


def outcasts(
    cuts: Collection[Cut], veterans: Collection[Host], worth: Callable[[Host], Any]
) -> dict[Host, str]:
    """Hosts without which no link is cut, with the reasons.

    Those with the most cuts go first, and of two equals the worthier stays. A veteran holds the
    job's state, and never makes way for a host that does not.
    """
    chosen = {}
    while cuts:
        inner = [cut for cut in cuts if cut.caller in veterans and cut.callee in veterans]
        strangers = collections.defaultdict(set)
        for caller, callee, _ in inner or cuts:
            strangers[caller].add(callee)
            strangers[callee].add(caller)
        suspects = [host for host in strangers if inner or host not in veterans]
        most = max(len(strangers[host]) for host in suspects)
        host = min((host for host in suspects if len(strangers[host]) == most), key=worth)
        caller, callee, problem = next(cut for cut in inner or cuts if host in cut[:2])
        chosen[host] = (
            problem if caller == callee else f"{caller} cannot reach {callee} ({problem})"
        )
        cuts = [cut for cut in cuts if host not in cut[:2]]
    return chosen
