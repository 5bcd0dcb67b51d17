"""The lines that an elastic job logs about its membership."""

from collections.abc import Mapping, Sequence

from roundel_launcher.common.hosts import Host
from roundel_launcher.common.text import counted
from roundel_launcher.driver.elastic.host_manager import HostState, Worker

MAX_ITEMS = 6


def generation(number: int, workers_by_host: Mapping[Host, Sequence[int]]) -> str:
    size = counted(sum(map(len, workers_by_host.values())), "rank")
    hosts = _listed([f"{host}:{len(workers)}" for host, workers in workers_by_host.items()], ", ")
    return f"generation {number} has {size} ({hosts})"


def shortage(count: int, needed: int, seconds: float) -> str:
    lack = f"needs {counted(needed, 'rank')} and has {count or 'none'}"
    return f"waiting up to {seconds:g} s for hosts, since the job {lack}"


def arrivals(new_workers: Sequence[Worker]) -> list[str]:
    numbers: dict[Host, list[str]] = {}
    for worker in new_workers:
        numbers.setdefault(worker.host, []).append(str(worker.number))
    return [
        f"worker{'s' * (len(own) > 1)} {_listed(own, ', ')} joined on {host}"
        for host, own in numbers.items()
    ]


def departure(host: Host, state: HostState) -> str:
    if state.is_preempted:
        return f"{host} was told to stop"
    if state.slots:
        return f"{host} is down to {counted(state.slots, 'slot')}"
    return f"{host} is no longer listed"


def with_reasons(text: str, reasons: Sequence[str]) -> str:
    return f"{text}: {_listed(reasons, '; ')}" if reasons else text


def headline(error: str) -> str:
    """A traceback's last line, or a message's first."""
    lines = error.strip().splitlines() or ["an error"]
    return lines[-1 if lines[0].startswith("Traceback") else 0]


def _listed(items: Sequence[str], separator: str) -> str:
    if len(items) > MAX_ITEMS + 1:
        items = [*items[:MAX_ITEMS], f"and {len(items) - MAX_ITEMS} more"]
    return separator.join(items)
