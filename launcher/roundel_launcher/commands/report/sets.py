"""Puts into words where the ranks of one process set parted."""

from collections.abc import Iterator

from roundel_launcher.commands.report.divergence import (
    Meeting,
    Parting,
    are_permuted,
    difference,
    first_of,
    waits_of,
)
from roundel_launcher.commands.report.dumps import Dump, Job, Operation
from roundel_launcher.commands.report.formatting import ranks_text, shortened
from roundel_launcher.commands.report.listing import grouped, quoted
from roundel_launcher.common.text import counted


def set_title(job: Job, key: str) -> str:
    found = job.sets[key]
    title = "Sends" if found.id is None else f"Process set {found.id}"
    return f"{title} ({ranks_text(found.ranks)})"


def set_lines(job: Job, key: str, parting: Parting) -> list[str]:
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
    counts = {dump.rank: counted(dump.matched[key], "operation") for dump in parting.members}
    if len(set(counts.values())) > 1:
        return [
            *found,
            "Nothing is open, but the dumps were made at different points:",
            *grouped(counts),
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
        yield from quoted(first_of(meeting).message or "The ranks disagreed on an option.")
    else:
        kind = "order" if are_permuted(list(refused.values())) else trait
        yield f"First difference: #{seq}, in the {kind}."
        yield from grouped({rank: _with_trait(each, trait) for rank, each in meeting.items()})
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
        yield from quoted(operation.message)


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
        yield from grouped(doings | {rank: _doing(job, rank, key) for rank in absent})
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
            f" in {set_title(job, other).lower()}" if is_elsewhere else ""
        )
    return f"nothing after {dump.latest}" if dump.latest else "submitted nothing"
