"""Puts a job's answers into words."""

import collections
import os
import shlex
import textwrap

from roundel_launcher.commands.status.client import Json
from roundel_launcher.common.text import counted, printable

# Ranks answer at different moments, so only for a longer wait can their answers be compared.
_STANDING_SECONDS = 1.0
_MOST_RANKS_NAMED = 8
_MOST_STACKS = 3


def describe_job(job: Json) -> str:
    size = "" if job["size"] is None else f", {counted(job['size'], 'rank')}"
    lines = [f"job {job['job']}{size}: {textwrap.shorten(shlex.join(job['command']), 80)}"]
    places = [f"rank {rank['rank']} ({rank['host']}, pid {rank['pid']})" for rank in job["ranks"]]
    width = max(map(len, places))
    for place, rank in zip(places, job["ranks"], strict=True):
        lines.append(f"  {place:{width}}  {_activity(rank, job)}")
        if "dump_error" in rank:
            lines.append(f"  {'':{width}}  could not dump: {rank['dump_error']}")
    lines += _stacks(job)
    if job["size"] is None:
        lines.append("No rank on this host answers, so those on other hosts could not be asked.")
    folders = {os.path.dirname(rank["dump"]) for rank in job["ranks"] if "dump" in rank}
    lines += [
        f"Dumped on each rank's host: roundel report {shlex.quote(f)}" for f in sorted(folders)
    ]
    return "\n".join(map(printable, lines))


def _stacks(job: Json) -> list[str]:
    """Of the ranks that are not blocked, the rarest first. Ranks that are alike share one."""
    alike = collections.defaultdict(list)
    for rank in job["ranks"]:
        if rank.get("stacks") and not rank["blocked_threads"]:
            alike[rank["stacks"]].append(rank["rank"])
    lines = []
    for stacks, ranks in sorted(alike.items(), key=lambda pair: len(pair[1]))[:_MOST_STACKS]:
        lines.append(f"  {_name_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'} here:")
        lines += [f"    {line}" for line in stacks.splitlines()]
    if len(alike) > _MOST_STACKS:
        lines.append("  The other ranks' stacks are in `roundel status --json`.")
    return lines


def _activity(rank: Json, job: Json) -> str:
    if not rank["answered"]:
        return "does not answer: it is frozen, suspended, cut off or gone"
    if rank["failure"]:
        return f"has failed: {textwrap.shorten(rank['failure']['message'], 300)}"
    done = f"{rank['finished']:,} finished"
    unfinished = _unfinished(rank)
    if not unfinished:
        if not rank["operations"]:
            return "is in the program, and has submitted nothing yet"
        (last,) = rank["operations"]
        since = _duration(_age(rank, last["ended"]))
        return f"is in the program, {since} after {_label(last)}; {done}"

    oldest = unfinished[0]
    age = _age(rank, oldest["submitted"])
    if oldest["state"] == "running":
        state = "transferring"
    elif age >= _STANDING_SECONDS and (absent := _absentees(oldest, rank, job)):
        state = f"not submitted by {_name_ranks(absent)}"
    else:
        state = "negotiating"
    at = f" at {' and '.join(rank['blocked_at'])}" if rank["blocked_at"] else ""
    where = f"is blocked{at} on" if rank["blocked_threads"] else "is in the program, with"
    more = f"; {rank['in_flight'] - 1:,} more in flight" if rank["in_flight"] > 1 else ""
    return f"{where} {_label(oldest)}, open for {_duration(age)}, {state}{more}; {done}"


def _unfinished(rank: Json) -> list[Json]:
    return [operation for operation in rank["operations"] if "ended" not in operation]


def _absentees(awaited: Json, rank: Json, job: Json) -> list[int]:
    """The members whose answers show that they have nothing open to match it."""
    listed = [one["ranks"] for one in rank["sets"] if one["set"] == awaited["set"]]
    absent = []
    for member in (job["ranks"][n] for n in (listed[0] if listed else range(job["size"]))):
        if not member["answered"] or member["in_flight"] > len(_unfinished(member)):
            continue
        in_set = [one for one in _unfinished(member) if one["set"] == awaited["set"]]
        if not any(_stands_for(one, awaited) for one in in_set):
            absent.append(member["rank"])
    return absent


def _stands_for(operation: Json, awaited: Json) -> bool:
    if "join" in (operation["op"], awaited["op"]):
        return bool(operation["op"] == "join")
    return bool(operation["name"] == awaited["name"])


def _label(operation: Json) -> str:
    if operation["name"]:
        return f"{operation['op']} {operation['name']!r}"
    form = f" of {operation['dtype']} {operation['shape']}" if "dtype" in operation else ""
    return f"{operation['op']}{form}"


def _age(rank: Json, time: int) -> float:
    return float(rank["time"] - time) / 1e6


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _name_ranks(ranks: list[int]) -> str:
    rest = len(ranks) - _MOST_RANKS_NAMED
    named = ", ".join(map(str, ranks[:_MOST_RANKS_NAMED])) + (f" and {rest} more" * (rest > 0))
    return f"rank {named}" if len(ranks) == 1 else f"ranks {named}"
