"""Formats the status of a job's ranks as text."""

import collections
import os
import shlex
import textwrap

from roundel_launcher.commands.live import wording
from roundel_launcher.commands.live.client import Json
from roundel_launcher.commands.report.formatting import ranks_text
from roundel_launcher.common.text import printable

# Ranks answer at different moments, so their answers are compared only for a wait this long.
_MIN_WAIT_SECONDS = 1.0
_MAX_STACKS = 3


def describe_job(job: Json) -> str:
    lines = [wording.job_title(job)]
    labels = [f"rank {rank['rank']} ({rank['host']}, pid {rank['pid']})" for rank in job["ranks"]]
    width = max(map(len, labels))
    for label, rank in zip(labels, job["ranks"], strict=True):
        lines.append(f"  {label:{width}}  {_activity(rank, job)}")
        if "dump_error" in rank:
            lines.append(f"  {'':{width}}  could not dump: {rank['dump_error']}")
    lines += _stacks(job)
    if job["size"] is None:
        lines.append(wording.NO_LOCAL_ANSWER)
    folders = {os.path.dirname(rank["dump"]) for rank in job["ranks"] if "dump" in rank}
    lines += [
        f"Dumped on each rank's host: roundel report {shlex.quote(f)}" for f in sorted(folders)
    ]
    return "\n".join(map(printable, lines))


def _stacks(job: Json) -> list[str]:
    """The distinct stacks of the ranks that are not blocked, least common first."""
    alike = collections.defaultdict(list)
    for rank in job["ranks"]:
        if rank.get("stacks") and not rank["blocked_threads"]:
            alike[rank["stacks"]].append(rank["rank"])
    lines = []
    for stacks, ranks in sorted(alike.items(), key=lambda pair: len(pair[1]))[:_MAX_STACKS]:
        lines.append(f"  {ranks_text(ranks)} {'is' if len(ranks) == 1 else 'are'} here:")
        lines += [f"    {line}" for line in stacks.splitlines()]
    if len(alike) > _MAX_STACKS:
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
        since = wording.duration_text(wording.seconds_since(rank, last["ended"]))
        return f"is in the program, {since} after {wording.operation_label(last)}; {done}"

    oldest = unfinished[0]
    age = wording.seconds_since(rank, oldest["submitted"])
    if oldest["state"] == "running":
        state = "transferring"
    elif age >= _MIN_WAIT_SECONDS and (absent := _missing_ranks(oldest, rank, job)):
        state = f"not submitted by {ranks_text(absent)}"
    else:
        state = "negotiating"
    at = f" at {' and '.join(rank['blocked_at'])}" if rank["blocked_at"] else ""
    where = f"is blocked{at} on" if rank["blocked_threads"] else "is in the program, with"
    more = f"; {rank['in_flight'] - 1:,} more in flight" if rank["in_flight"] > 1 else ""
    label, duration = wording.operation_label(oldest), wording.duration_text(age)
    return f"{where} {label}, open for {duration}, {state}{more}; {done}"


def _unfinished(rank: Json) -> list[Json]:
    return [operation for operation in rank["operations"] if "ended" not in operation]


def _missing_ranks(awaited: Json, rank: Json, job: Json) -> list[int]:
    """The members whose answers show that they have not submitted `awaited`."""
    listed = [one["ranks"] for one in rank["sets"] if one["set"] == awaited["set"]]
    absent = []
    for member in (job["ranks"][n] for n in (listed[0] if listed else range(job["size"]))):
        if not member["answered"] or member["in_flight"] > len(_unfinished(member)):
            continue
        in_set = [one for one in _unfinished(member) if one["set"] == awaited["set"]]
        if not any(_matches(one, awaited) for one in in_set):
            absent.append(member["rank"])
    return absent


def _matches(operation: Json, awaited: Json) -> bool:
    if "join" in (operation["op"], awaited["op"]):
        return bool(operation["op"] == "join")
    return bool(operation["name"] == awaited["name"])
