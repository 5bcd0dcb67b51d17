"""The report on a job's dumps: the first cause of its failure, and where the ranks diverged."""

import re
from collections import Counter
from collections.abc import Iterator

from roundel_launcher.commands.report.divergence import find_divergence
from roundel_launcher.commands.report.divergence_text import set_lines, set_title
from roundel_launcher.commands.report.dumps import Collection, Failure, Job
from roundel_launcher.commands.report.formatting import (
    MAX_LISTED,
    indented,
    quoted,
    ranks_text,
    shortened,
    truncated,
)
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.text import counted

SILENT_HOST = re.compile(r"\(([^()]*), pid \d+\) has sent rank \d+ no heartbeat")


def lines(collection: Collection, wanted: str | None) -> list[str]:
    job = next((job for job in collection.jobs if wanted in (None, job.name)), None)
    if job is None:
        names = ", ".join(truncated([job.name for job in collection.jobs]))
        raise LaunchError(f"there are no dumps of job {wanted}, only of {names}")
    divergences = {key: find_divergence(job, key) for key in job.sets}
    # Sets in which something went wrong come first.
    keys = sorted(divergences, key=lambda key: (divergences[key].is_clean, len(key), key))
    sections = [
        [f"Job {_job_text(job)}", *_gaps(job)],
        _first_cause(job),
        *(
            [set_title(job, key), *indented(set_lines(job, key, divergences[key]))]
            for key in keys[:MAX_LISTED]
        ),
    ]
    if rest := keys[MAX_LISTED:]:
        unfinished = sum(not divergences[key].is_clean for key in rest)
        sections.append(
            [f"Not shown: {counted(len(rest), 'set')}, {unfinished} with unfinished operations."]
        )
    if others := [_job_text(other) for other in collection.jobs if other is not job]:
        sections.append(["Other jobs, which --job selects:", *indented(truncated(others))])
    if collection.unreadable:
        sections.append(["Left out:", *indented(truncated(collection.unreadable))])
    return [line for section in sections for line in ["", *section]][1:]


def _job_text(job: Job) -> str:
    dumped = f"{counted(len(job.dumps), 'dump')}, the latest at {job.time:%Y-%m-%d %H:%M:%S}"
    return f"{shortened(job.name)}: {counted(job.size, 'rank')}, {dumped}"


def _gaps(job: Job) -> Iterator[str]:
    if missing := set(range(job.size)) - set(job.dumps):
        yield (
            f"No dump from {ranks_text(missing)}. A rank that was killed, froze or had exited "
            "writes none; other hosts keep their own."
        )
    if wrapped := [rank for rank, dump in job.dumps.items() if dump.has_wrapped]:
        yield f"Only the latest operations of {ranks_text(wrapped)} are on record."


def _first_cause(job: Job) -> list[str]:
    failures = {rank: dump.failure for rank, dump in job.dumps.items() if dump.failure}
    if not failures:
        return ["No rank had failed. These dumps were made on request, so ranks may only be late."]

    # Time is only the tie-breaker, since the hosts' clocks differ.
    def precedence(item: tuple[int, Failure]) -> tuple[bool, bool, int]:
        _, failure = item
        return failure.code == "peer_lost", failure.is_from_peer, failure.time

    rank, failure = min(_majority_side(failures).items(), key=precedence)
    observer = f"rank {rank} ({shortened(job.dumps[rank].host)}, pid {job.dumps[rank].pid})"
    is_own = failure.code not in ("peer_lost", "stalled") and not failure.is_from_peer
    title = f"First cause: {observer} failed." if is_own else f"First cause, as {observer} saw it:"
    alike = [other for other, each in failures.items() if each.message == failure.message]
    if is_own and len(alike) > 1:
        title = f"First cause: {ranks_text(alike)} failed alike."
    return [title, *quoted(failure.message)]


def _majority_side(failures: dict[int, Failure]) -> dict[int, Failure]:
    """In a network partition each side blames the other. Keep the larger side's failures."""
    found = {rank: SILENT_HOST.search(each.message) for rank, each in failures.items()}
    blamed = {rank: match[1] for rank, match in found.items() if match}
    votes = Counter(blamed.values())
    outvoted = {rank for rank, host in blamed.items() if votes[host] < max(votes.values())}
    return {rank: each for rank, each in failures.items() if rank not in outvoted}
