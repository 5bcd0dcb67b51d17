"""Describes where the ranks of one process set diverged."""

from collections.abc import Iterator

from roundel_launcher.commands.report.divergence import (
    Divergence,
    Records,
    are_permuted,
    difference,
    first_of,
    unmatched_of,
)
from roundel_launcher.commands.report.dumps import Dump, Job, Operation
from roundel_launcher.commands.report.formatting import grouped, quoted, ranks_text, shortened
from roundel_launcher.common.text import counted


def set_title(job: Job, key: str) -> str:
    found = job.sets[key]
    title = "Sends" if found.id is None else f"Process set {found.id}"
    return f"{title} ({ranks_text(found.ranks)})"


def set_lines(job: Job, key: str, divergence: Divergence) -> list[str]:
    last = divergence.last_common
    everyone = "all" if len(divergence.members) == len(job.sets[key].ranks) else "all with a dump"
    found = [
        f"Last completed by {everyone}: " + (f"#{last.seq}, {last}" if last else "none on record")
    ]
    mismatches = {seq: each for seq, each in divergence.matched.items() if _is_mismatch(each)}
    if mismatches:
        found += _mismatch_lines(mismatches, last)
    # An operation before the last completed one is not where the ranks stopped.
    stuck = [
        seq for seq in divergence.matched if seq not in mismatches and not _is_before(seq, last)
    ]
    if stuck:
        found += _unfinished_lines(stuck[0], divergence.matched[stuck[0]])
    if divergence.unmatched:
        found += _missing_lines(job, key, divergence)
    if len(found) > 1:
        return found
    counts = {dump.rank: counted(dump.matched[key], "operation") for dump in divergence.members}
    if len(set(counts.values())) > 1:
        found.append("Nothing is open, but the dumps were made at different points:")
        return found + grouped(counts)
    return [*found, "Nothing is open, and nothing differs."]


def _is_mismatch(records: Records) -> bool:
    return any(each.error == "mismatch" for each in records.values()) or bool(difference(records))


def _is_before(seq: int, last: Operation | None) -> bool:
    return last is not None and last.seq is not None and seq < last.seq


def _mismatch_lines(mismatches: dict[int, Records], last: Operation | None) -> Iterator[str]:
    seq, records = next(iter(mismatches.items()))
    attribute = difference(records)
    if attribute is None:
        yield f"First difference: #{seq}, {first_of(records).label} was refused."
        yield from quoted(first_of(records).message or "The ranks disagreed on an option.")
    else:
        kind = "order" if are_permuted(list(mismatches.values())) else attribute
        yield f"First difference: #{seq}, in the {kind}."
        yield from grouped(
            {rank: _with_attribute(each, attribute) for rank, each in records.items()}
        )
        if not first_of(records).name:
            yield "  Unnamed operations match by their order, so one more or less shifts the rest."
    if len(mismatches) > 1:
        yield f"  In all, {len(mismatches):,} operations differ, up to #{max(mismatches)}."
    if _is_before(max(mismatches), last):
        yield "  The ranks went on after that."


def _with_attribute(operation: Operation, attribute: str) -> str:
    if attribute in ("operation", "dtype", "shape"):
        return str(operation)
    value = shortened(str(operation.attributes.get(attribute)))
    return f"{operation}, where the {attribute} is {value}"


def _unfinished_lines(seq: int, records: Records) -> Iterator[str]:
    operation = first_of(records)
    yield f"Matched, but not completed by {ranks_text(records)}: #{seq}, {operation}"
    if operation.error == "non_finite" and operation.message:
        yield from quoted(operation.message)


def _missing_lines(job: Job, key: str, divergence: Divergence) -> Iterator[str]:
    records = divergence.unmatched[0]
    operation = first_of(records)
    joined = {rank for each in divergence.unmatched for rank in each if each[rank].op == "join"}
    absent = set(job.sets[key].ranks) - set(records) - joined
    if not absent:
        yield f"Submitted by all, but not yet matched: {operation}"
    elif not absent & set(job.dumps):
        yield f"First difference: {operation.label} waits for {ranks_text(absent)}, with no dump."
    else:
        kind = _why_missing(
            operation, [job.dumps[rank] for rank in absent & set(job.dumps)], divergence
        )
        yield f"First difference: {operation.label} is missing on {ranks_text(absent)}{kind}."
    if absent or difference(records):
        activities = {rank: f"submitted {each}" for rank, each in records.items()}
        activities |= dict.fromkeys(joined - set(records), "joined")
        yield from grouped(activities | {rank: _activity(job, rank, key) for rank in absent})
    if sum(map(len, divergence.unmatched)) > len(set().union(*divergence.unmatched)):
        yield f"  In all, {len(divergence.unmatched):,} operations are unmatched."


def _why_missing(operation: Operation, absent: list[Dump], divergence: Divergence) -> str:
    instead = next((waits[0] for dump in absent if (waits := unmatched_of(dump))), None)
    if instead is None:
        return ""
    if instead.set != operation.set:
        return "; the ranks wait in different sets"
    # Names that have been matched before cannot be misspelled.
    if {operation.match_key, instead.match_key} <= {each.match_key for each in divergence.history}:
        return "; the order differs, or one was skipped"
    return "; the names differ"


def _activity(job: Job, rank: int, key: str) -> str:
    if (dump := job.dumps.get(rank)) is None:
        return "no dump"
    if waits := unmatched_of(dump):
        other = waits[0].set
        is_elsewhere = other != key and other in job.sets
        return f"submitted {waits[0]}" + (
            f" in {set_title(job, other).lower()}" if is_elsewhere else ""
        )
    return f"nothing after {dump.latest}" if dump.latest else "submitted nothing"
