"""The flags of an elastic job."""

import argparse
import math
import os

from roundel._limits import MAX_COOLDOWN, MAX_RANKS
from roundel_launcher.cli.arguments import Flags
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.driver.spec import ElasticSpec

DEFAULT_TIMEOUT = 600.0


def define(group: Flags) -> None:
    add = group.add_argument
    add("--host-discovery-script", metavar="COMMAND", help="prints lines of `host` or `host:4`")
    add("--min-num-proc", "--min-np", type=int, metavar="N", help="the fewest ranks (default: -np)")
    add("--max-num-proc", "--max-np", type=int, metavar="N", help="the most ranks")
    add("--slots-per-host", type=int, metavar="N", help="for hosts that are printed without")
    add("--elastic-timeout", type=float, metavar="SECONDS", help="the wait for enough slots")
    add("--reset-limit", type=int, metavar="N", help="how often the ranks may change")
    add(
        "--blacklist-cooldown-range",
        type=int,
        nargs=2,
        metavar=("MIN", "MAX"),
        help="for how many seconds a host that failed is left out (default: 1, then doubling)",
    )


def read(options: argparse.Namespace) -> ElasticSpec | None:
    """None unless a script or --min-np makes the job elastic. The other flags then mean nothing."""
    script, size = options.host_discovery_script, options.num_proc
    if script is None and options.min_num_proc is None:
        return None
    if script is not None and (options.hosts is not None or options.hostfile is not None):
        raise LaunchError("--host-discovery-script cannot go with -H or --hostfile")
    if script is not None and not script.strip():
        raise LaunchError("--host-discovery-script is empty, but it must be a command")
    _check("-np", size, 1, MAX_RANKS)
    # As in Horovod, 0 ranks or seconds is the default.
    fewest = options.min_num_proc or size
    most = min(options.max_num_proc or MAX_RANKS, MAX_RANKS)
    _check("--min-np", fewest, 1, MAX_RANKS)
    _check("--max-np", most, fewest, MAX_RANKS)
    _check("--slots-per-host", options.slots_per_host, 1)
    _check("--elastic-timeout", options.elastic_timeout, 0)
    _check("--reset-limit", options.reset_limit, 0)
    return ElasticSpec(
        min_ranks=fewest,
        max_ranks=most,
        discovery_script=script,
        slots_per_host=options.slots_per_host,
        timeout=options.elastic_timeout or _timeout_of_environment(),
        reset_limit=options.reset_limit,
        cooldown=_cooldown(options.blacklist_cooldown_range),
    )


def _cooldown(ends: list[int] | None) -> tuple[int, int] | None:
    if ends is None:
        return None
    _check("MIN of --blacklist-cooldown-range", ends[0], 1, MAX_COOLDOWN)
    _check("MAX of --blacklist-cooldown-range", ends[1], ends[0], MAX_COOLDOWN)
    return ends[0], ends[1]


def _timeout_of_environment() -> float:
    text = os.environ.get(name := "HOROVOD_ELASTIC_TIMEOUT", "").strip()
    try:
        seconds = float(text or 0)
    except ValueError:
        raise LaunchError(f"{name} is {text!r}, but it must be a number of seconds") from None
    _check(name, seconds, 0)
    return seconds or DEFAULT_TIMEOUT


def _check(what: str, value: float | None, low: int, high: float = math.inf) -> None:
    if value is not None and not low <= value <= high:
        allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise LaunchError(f"{what} is {value:g}, but it must be {allowed}")
