"""Which links are timed, and which of them are much slower than the rest."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import NamedTuple

from roundel_launcher.commands.doctor.findings import Check, Finding, Severity, culprits_of, named
from roundel_launcher.common.text import counted

MAX_ROUNDS = 9
# Links are measured against the best quarter, since one slow host of three spoils most of them.
BANDWIDTH_FACTOR = 3
LATENCY_FACTOR = 5
# Less than this comes and goes with the scheduler and the CPU's sleep states.
MIN_EXTRA_LATENCY = 0.5e-3


class Link(NamedTuple):
    """One direction between two hosts, which are given by their indices in the job."""

    sender: int
    receiver: int
    seconds: float
    bits_per_second: float


def rounds(hosts: int) -> list[list[tuple[int, int]]]:
    """A round-robin schedule: one partner per host and round. Up to 10 hosts, it has all pairs."""
    circle = hosts - 1 + hosts % 2  # Odd. A host paired with itself gets the last host instead.
    count = min(circle, MAX_ROUNDS)
    schedule = []
    for total in (turn * circle // count for turn in range(count)):
        partners = ((a, (total - a) % circle) for a in range(circle))
        pairs = [(a, b if a < b else circle) for a, b in partners if a <= b]
        schedule.append([(a, b) for a, b in pairs if b < hosts])
    return [pairs for pairs in schedule if pairs]


def low_bandwidth(links: Sequence[Link]) -> list[Link]:
    least = _good_bandwidth(links) / BANDWIDTH_FACTOR
    return [link for link in links if link.bits_per_second < least]


def high_latency(links: Sequence[Link]) -> list[Link]:
    good = _good_latency(links)
    most = max(good * LATENCY_FACTOR, good + MIN_EXTRA_LATENCY)
    return [link for link in links if link.seconds > most]


def check_links(links: Sequence[Link], hosts: Sequence[str]) -> Check:
    def rate(slow: Sequence[Link]) -> str:
        own = median(link.bits_per_second for link in slow)
        return f"{_rate_text(own)}, where good links carry {_rate_text(_good_bandwidth(links))}"

    def delay(slow: Sequence[Link]) -> str:
        own = _time_text(median(link.seconds for link in slow))
        return f"a latency of {own}, where good links have {_time_text(_good_latency(links))}"

    findings = [
        *_blame(low_bandwidth(links), hosts, rate),
        *_blame(high_latency(links), hosts, delay),
    ]
    pairs = math.comb(len(hosts), 2)
    timed = f"{len(links) // 2:,} of " * (len(links) // 2 < pairs) + counted(pairs, "link")
    rates = [link.bits_per_second for link in links]
    latency = _time_text(median(link.seconds for link in links))
    summary = f"{timed}: {latency}, {_rate_text(median(rates))} (slowest {_rate_text(min(rates))})"
    return Check("links", summary, findings)


def _blame(
    slow: list[Link], hosts: Sequence[str], describe: Callable[[Sequence[Link]], str]
) -> Iterator[Finding]:
    """A host that is slow with several partners is at fault itself; with one, either may be."""
    for host, own in culprits_of(slow, lambda link: (link.sender, link.receiver)).items():
        to = named(hosts[link.receiver] for link in own if link.sender == host)
        of = named(hosts[link.sender] for link in own if link.receiver == host)
        ways = [f"to {to}"] * bool(to) + [f"from {of}"] * bool(of)
        way = f"to and from {to}" if to == of else " and ".join(ways)
        is_alone = len({link.sender + link.receiver for link in own}) == 1
        fix = (
            f"check the speed (`ethtool`, `ibstat`), cable, `tc qdisc` and load "
            f"{'of both hosts, and the switches between them' if is_alone else 'of this host'}"
        )
        yield Finding(Severity.WARNING, (hosts[host],), f"slow {way}: {describe(own)}", fix)


def _good_bandwidth(links: Sequence[Link]) -> float:
    return sorted((link.bits_per_second for link in links), reverse=True)[len(links) // 4]


def _good_latency(links: Sequence[Link]) -> float:
    return sorted(link.seconds for link in links)[len(links) // 4]


def _rate_text(bits: float) -> str:
    return f"{bits / 1e9:.1f} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:.0f} Mbit/s"


def _time_text(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"
