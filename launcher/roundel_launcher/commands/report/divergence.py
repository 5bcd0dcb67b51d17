"""Aligns the operations of a process set's members, to find where they diverged."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from roundel_launcher.commands.report.dumps import ATTRIBUTES, Dump, Job, Operation

# In these collectives, the first dimension may differ between members.
VARIABLE_FIRST_DIM = {"allgather", "alltoall", "gather", "scatter", "send", "receive"}

# One operation: the record of each rank that has not completed it.
Records = dict[int, Operation]


@dataclass(frozen=True)
class Divergence:
    members: list[Dump]
    last_common: Operation | None
    # By sequence number: operations that were matched, but that some rank did not complete.
    matched: dict[int, Records]
    # Operations that some member has not submitted, oldest first.
    unmatched: list[Records]
    history: list[Operation]

    @property
    def is_clean(self) -> bool:
        return not self.matched and not self.unmatched


def find_divergence(job: Job, key: str) -> Divergence:
    members = [
        dump for dump in map(job.dumps.get, job.sets[key].ranks) if dump and key in dump.matched
    ]
    history = job.completed[key]
    matched: dict[int, Records] = defaultdict(dict)
    for dump in members:
        for each in dump.unfinished:
            if each.set == key and each.seq is not None:
                matched[each.seq][dump.rank] = each
    known = sorted((history | {seq: first_of(each) for seq, each in matched.items()}).items())

    unmatched: dict[tuple[str | None, int], Records] = defaultdict(dict)
    ages: dict[tuple[str | None, int], int] = {}
    for dump in members:
        # A rank may have stopped before it learned of matches that other ranks have executed.
        unseen: dict[str | None, deque[int]] = defaultdict(deque)
        for seq, each in known:
            if seq >= dump.matched[key]:
                unseen[each.match_key].append(seq)
        uses: Counter[str | None] = Counter()
        for age, each in enumerate(unmatched_of(dump)):
            if each.set != key:
                continue
            if unseen[each.match_key]:
                matched[unseen[each.match_key].popleft()][dump.rank] = each
                continue
            uses[each.match_key] += 1
            place = each.match_key, uses[each.match_key]
            unmatched[place][dump.rank] = each
            ages[place] = min(age, ages.get(place, age))

    reached = min((dump.matched[key] for dump in members), default=0)
    common = [seq for seq in history if seq < reached and seq not in matched]

    def relevance(place: tuple[str | None, int]) -> tuple[bool, int, int]:
        # A join waits by design, and of two groups that disagree the larger is more likely right.
        return first_of(unmatched[place]).op == "join", ages[place], -len(unmatched[place])

    return Divergence(
        members,
        history[max(common)] if common else None,
        dict(sorted(matched.items())),
        [unmatched[place] for place in sorted(unmatched, key=relevance)],
        list(history.values()),
    )


def first_of(records: Records) -> Operation:
    return next(iter(records.values()))


def unmatched_of(dump: Dump) -> list[Operation]:
    return [each for each in dump.unfinished if each.seq is None]


def _signature(operation: Operation) -> dict[str, object]:
    """The attributes on which all members must agree."""
    signature = dict(operation.attributes)
    if operation.op in VARIABLE_FIRST_DIM and "shape" in signature:
        signature["shape"] = signature["shape"][1:]
    if operation.op in ("send", "receive"):
        signature |= {"operation": "send", "root": None}
    return signature


def difference(records: Records) -> str | None:
    """The first attribute in which the ranks differ."""
    first, *others = map(_signature, records.values())
    for attribute in ATTRIBUTES.values():
        if any(other.get(attribute) != first.get(attribute) for other in others):
            return attribute
    return None


def are_permuted(operations: list[Records]) -> bool:
    """Whether all ranks submitted the same operations, possibly in a different order."""
    submitted: dict[int, Counter[str]] = defaultdict(Counter)
    for records in operations:
        for rank, operation in records.items():
            submitted[rank][repr((operation.name, _signature(operation)))] += 1
    first, *others = submitted.values()
    return all(other == first for other in others)
