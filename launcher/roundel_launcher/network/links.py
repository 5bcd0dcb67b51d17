"""Tests the links of an elastic job, and chooses which hosts must go when some are broken."""

import collections
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from roundel_launcher.agent.messages import Endpoint
from roundel_launcher.agent.probe import NO_ANSWER_YET
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.hosts import Host
from roundel_launcher.common.interfaces import Address
from roundel_launcher.network import routes


class BrokenLink(NamedTuple):
    """Source and target are the same host if that has no usable address."""

    source: Host
    target: Host
    problem: str


def check_links(
    endpoints: Mapping[Host, Endpoint], iface: str, prober: routes.Prober
) -> tuple[dict[Host, list[Address]], list[BrokenLink]]:
    """Each host's working addresses, and the links that work at no address."""
    hosts, everyone = list(endpoints), list(endpoints.values())
    candidates: list[list[Address]] = []
    for host in reversed(hosts):  # If two hosts are at fault, the newer one is named.
        try:
            candidates.insert(0, routes.candidates_of(endpoints[host], everyone, iface))
        except LaunchError as error:
            return {}, [BrokenLink(host, host, str(error))]
    for grace in routes.GRACE_SECONDS:
        failures = routes.try_addresses(everyone, candidates, prober, grace)
        counts = collections.Counter((f.source, f.target) for f in failures)
        broken = {pair for pair, count in counts.items() if count == len(candidates[pair[1]])}
        failed = {(f.target, f.address) for f in failures if (f.source, f.target) not in broken}
        working = [[a for a in own if (to, a) not in failed] for to, own in enumerate(candidates)]
        if all(working) or not any(f.problem == NO_ANSWER_YET for f in failures):
            break
    # If no single address of a host works for all the others, the ranks try them all.
    usable = routes.common_subnet_first([w or c for w, c in zip(working, candidates, strict=True)])
    return dict(zip(hosts, usable, strict=True)), [
        BrokenLink(hosts[source], hosts[to], f"{address.ip}: {problem}")
        for source, to, address, problem in failures
        if (source, to) in broken and address == candidates[to][0]
    ]


def hosts_to_evict(
    links: Collection[BrokenLink], with_state: Collection[Host], priority: Callable[[Host], Any]
) -> dict[Host, str]:
    """Hosts without which no link is broken, each with the reason.

    Those with the most broken links go first, and among equals the one with the lowest priority. A
    host that holds the training state is never evicted for the sake of one that does not.
    """
    evicted = {}
    while links:
        inner = [link for link in links if link.source in with_state and link.target in with_state]
        unreachable = collections.defaultdict(set)
        for source, target, _ in inner or links:
            unreachable[source].add(target)
            unreachable[target].add(source)
        suspects = [host for host in unreachable if inner or host not in with_state]
        most = max(len(unreachable[host]) for host in suspects)
        host = min((host for host in suspects if len(unreachable[host]) == most), key=priority)
        source, target, problem = next(link for link in inner or links if host in link[:2])
        evicted[host] = (
            problem if source == target else f"{source} cannot reach {target} ({problem})"
        )
        links = [link for link in links if host not in link[:2]]
    return evicted
