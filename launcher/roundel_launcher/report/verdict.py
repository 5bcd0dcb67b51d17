"""Says what a job's dumps show: the first cause, and where the ranks parted."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from roundel_launcher.job import LaunchError
from roundel_launcher.report.dumps import Collection, Dump, Failure, Job, Operation
from roundel_launcher.report.parting import (
    Meeting,
    Parting,
    are_permuted,
    difference,
    first_of,
    line_up,
    waits_of,
)
from roundel_launcher.report.words import counted, ranks_text, shortened

# Of anything that is listed, so that the answer is short for any number of ranks.
MOST = 5
MOST_MESSAGE_LINES = 12
SILENT_HOST = re.compile(r"\(([^()]*), pid \d+\) has sent rank \d+ no heartbeat")


def lines(collection: Collection, wanted: str | None) -> list[str]:
    job = next((job for job in collection.jobs if wanted in (None, job.name)), None)
    if job is None:
        names = ", ".join(_few([job.name for job in collection.jobs]))
        raise LaunchError(f"there are no dumps of job {wanted}, only of {names}")
    partings = {key: line_up(job, key) for key in job.sets}
    # Sets in which something went wrong come first.
    keys = sorted(partings, key=lambda key: (partings[key].is_quiet, len(key), key))
    sections = [
        [f"Job {_job_text(job)}", *_gaps(job)],
        _first_cause(job),
        *(
            [_set_title(job, key), *_indented(_set_lines(job, key, partings[key]))]
            for key in keys[:MOST]
        ),
    ]
    if rest := keys[MOST:]:
        troubled = sum(not partings[key].is_quiet for key in rest)
        sections.append(
            [f"Not shown: {counted(len(rest), 'set')}, {troubled} with unfinished operations."]
        )
    if others := [_job_text(other) for other in collection.jobs if other is not job]:
        sections.append(["Other jobs, which --job selects:", *_indented(_few(others))])
    if collection.unreadable:
        sections.append(["Left out:", *_indented(_few(collection.unreadable))])
    return [line for section in sections for line in ["", *section]][1:]


def _few(items: list[str], most: int = MOST) -> list[str]:
    return items if len(items) <= most + 1 else [*items[:most], f"and {len(items) - most:,} more"]


def _indented(texts: list[str]) -> list[str]:
    return [f"  {text}" for text in texts]


def _grouped(texts: dict[int, str]) -> list[str]:
    """A line for each text, with the ranks that share it. The largest camp is first."""
    camps = defaultdict(list)
    for rank, text in texts.items():
        camps[text].append(rank)
    ordered = sorted(camps.items(), key=lambda camp: (-len(camp[1]), min(camp[1])))
    return _indented(_few([f"{ranks_text(ranks)}: {text}" for text, ranks in ordered]))


def _quoted(message: str) -> list[str]:
    return _indented(
        _few([shortened(line, 600) for line in message.split("\n")], MOST_MESSAGE_LINES)
    )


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

    # The time decides last, since the hosts' clocks differ.
    def precedence(item: tuple[int, Failure]) -> tuple[bool, bool, int]:
        _, failure = item
        return failure.code == "peer_lost", failure.is_hearsay, failure.time

    rank, failure = min(_without_the_cut_off(failures).items(), key=precedence)
    witness = f"rank {rank} ({shortened(job.dumps[rank].host)}, pid {job.dumps[rank].pid})"
    is_own = failure.code not in ("peer_lost", "stalled") and not failure.is_hearsay
    title = f"First cause: {witness} failed." if is_own else f"First cause, as {witness} saw it:"
    alike = [other for other, each in failures.items() if each.message == failure.message]
    if is_own and len(alike) > 1:
        title = f"First cause: {ranks_text(alike)} failed alike."
    return [title, *_quoted(failure.message)]


def _without_the_cut_off(failures: dict[int, Failure]) -> dict[int, Failure]:
    """The two sides of a cut link blame each other. The larger one is believed."""
    found = {rank: SILENT_HOST.search(each.message) for rank, each in failures.items()}
    blamed = {rank: match[1] for rank, match in found.items() if match}
    votes = Counter(blamed.values())
    outvoted = {rank for rank, host in blamed.items() if votes[host] < max(votes.values())}
    return {rank: each for rank, each in failures.items() if rank not in outvoted}


def _set_title(job: Job, key: str) -> str:
    found = job.sets[key]
    title = "Sends" if found.id is None else f"Process set {found.id}"
    return f"{title} ({ranks_text(found.ranks)})"


def _set_lines(job: Job, key: str, parting: Parting) -> list[str]:
    last = parting.last_common
    everyone = "all" if len(parting.members) == len(job.sets[key].ranks) else "all with a dump"
    found = [
        f"Last completed by {everyone}: " + (f"#{last.seq}, {last}" if last else "none on record")
    ]
    refused = {seq: each for seq, each in parting.matched.items() if _is_refused(each)}
    if refused:
        found += _refusal(refused, last)
    # One that the ranks got past is not where they stopped.
    stuck = [seq for seq in parting.matched if seq not in refused and not _is_before(seq, last)]
    if stuck:
        found += _unfinished(stuck[0], parting.matched[stuck[0]])
    if parting.unmatched:
        found += _absence(job, key, parting)
    if len(found) > 1:
        return found
    counts = {dump.rank: f"{counted(dump.matched[key], 'operation')}" for dump in parting.members}
    if len(set(counts.values())) > 1:
        return [
            *found,
            "Nothing is open, but the dumps were made at different points:",
            *_grouped(counts),
        ]
    return [*found, "Nothing is open, and nothing differs."]


def _is_refused(meeting: Meeting) -> bool:
    return any(each.error == "mismatch" for each in meeting.values()) or bool(difference(meeting))


def _is_before(seq: int, last: Operation | None) -> bool:
    return last is not None and last.seq is not None and seq < last.seq


def _refusal(refused: dict[int, Meeting], last: Operation | None) -> Iterator[str]:
    seq, meeting = next(iter(refused.items()))
    trait = difference(meeting)
    if trait is None:
        yield f"First difference: #{seq}, {first_of(meeting).label} was refused."
        yield from _quoted(first_of(meeting).message or "The ranks disagreed on an option.")
    else:
        kind = "order" if are_permuted(list(refused.values())) else trait
        yield f"First difference: #{seq}, in the {kind}."
        yield from _grouped({rank: _with_trait(each, trait) for rank, each in meeting.items()})
        if not first_of(meeting).name:
            yield "  Unnamed operations match by their order, so one more or less shifts the rest."
    if len(refused) > 1:
        yield f"  In all, {len(refused):,} operations differ, up to #{max(refused)}."
    if _is_before(max(refused), last):
        yield "  The ranks went on after that."


def _with_trait(operation: Operation, trait: str) -> str:
    if trait in ("operation", "dtype", "shape"):
        return str(operation)
    return f"{operation}, where the {trait} is {shortened(str(operation.traits.get(trait)))}"


def _unfinished(seq: int, meeting: Meeting) -> Iterator[str]:
    operation = first_of(meeting)
    yield f"Matched, but not completed by {ranks_text(meeting)}: #{seq}, {operation}"
    if operation.error == "non_finite" and operation.message:
        yield from _quoted(operation.message)


def _absence(job: Job, key: str, parting: Parting) -> Iterator[str]:
    meeting = parting.unmatched[0]
    operation = first_of(meeting)
    joined = {rank for each in parting.unmatched for rank in each if each[rank].op == "join"}
    absent = set(job.sets[key].ranks) - set(meeting) - joined
    if not absent:
        yield f"Submitted by all, but not yet matched: {operation}"
    elif not absent & set(job.dumps):
        yield f"First difference: {operation.label} waits for {ranks_text(absent)}, with no dump."
    else:
        kind = _kind_of_absence(
            operation, [job.dumps[rank] for rank in absent & set(job.dumps)], parting
        )
        yield f"First difference: {operation.label} is missing on {ranks_text(absent)}{kind}."
    if absent or difference(meeting):
        doings = {rank: f"submitted {each}" for rank, each in meeting.items()}
        doings |= dict.fromkeys(joined - set(meeting), "joined")
        yield from _grouped(doings | {rank: _doing(job, rank, key) for rank in absent})
    if sum(map(len, parting.unmatched)) > len(set().union(*parting.unmatched)):
        yield f"  In all, {len(parting.unmatched):,} operations are unmatched."


def _kind_of_absence(operation: Operation, absent: list[Dump], parting: Parting) -> str:
    instead = next((waits[0] for dump in absent if (waits := waits_of(dump))), None)
    if instead is None:
        return ""
    if instead.set != operation.set:
        return "; the ranks wait in different sets"
    # Names that have met before are not misspelled.
    if {operation.queue, instead.queue} <= {each.queue for each in parting.history}:
        return "; the order differs, or one was skipped"
    return "; the names differ"


def _doing(job: Job, rank: int, key: str) -> str:
    if (dump := job.dumps.get(rank)) is None:
        return "no dump"
    if waits := waits_of(dump):
        other = waits[0].set
        is_elsewhere = other != key and other in job.sets
        return f"submitted {waits[0]}" + (
            f" in {_set_title(job, other).lower()}" if is_elsewhere else ""
        )
    return f"nothing after {dump.latest}" if dump.latest else "submitted nothing"
