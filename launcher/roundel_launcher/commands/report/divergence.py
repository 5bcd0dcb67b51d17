"""Lines up the members' operations in a process set, to find where they parted."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from roundel_launcher.commands.report.dumps import TRAITS, Dump, Job, Operation

# Members may differ in the first dimension of these.
FREE_ROWS = {"allgather", "alltoall", "gather", "scatter", "send", "receive"}

# One operation, by the ranks that have not completed it.
Meeting = dict[int, Operation]


@dataclass(frozen=True)
class Parting:
    members: list[Dump]
    last_common: Operation | None
    # By seq: those that the members matched, and that some did not complete.
    matched: dict[int, Meeting]
    # Those that still lack a member, the oldest first.
    unmatched: list[Meeting]
    history: list[Operation]

    @property
    def is_quiet(self) -> bool:
        return not self.matched and not self.unmatched


def line_up(job: Job, key: str) -> Parting:
    members = [
        dump for dump in map(job.dumps.get, job.sets[key].ranks) if dump and key in dump.matched
    ]
    history = job.completed[key]
    matched: dict[int, Meeting] = defaultdict(dict)
    for dump in members:
        for each in dump.unfinished:
            if each.set == key and each.seq is not None:
                matched[each.seq][dump.rank] = each
    known = sorted((history | {seq: first_of(each) for seq, each in matched.items()}).items())

    unmatched: dict[tuple[str | None, int], Meeting] = defaultdict(dict)
    ages: dict[tuple[str | None, int], int] = {}
    for dump in members:
        # A rank may have stopped before it heard of matches that others have acted on.
        unheard: dict[str | None, deque[int]] = defaultdict(deque)
        for seq, each in known:
            if seq >= dump.matched[key]:
                unheard[each.queue].append(seq)
        uses: Counter[str | None] = Counter()
        for age, each in enumerate(waits_of(dump)):
            if each.set != key:
                continue
            if unheard[each.queue]:
                matched[unheard[each.queue].popleft()][dump.rank] = each
                continue
            uses[each.queue] += 1
            place = each.queue, uses[each.queue]
            unmatched[place][dump.rank] = each
            ages[place] = min(age, ages.get(place, age))

    reached = min((dump.matched[key] for dump in members), default=0)
    common = [seq for seq in history if seq < reached and seq not in matched]
    return Parting(
        members,
        history[max(common)] if common else None,
        dict(sorted(matched.items())),
        # A join waits for the others by design, and of two camps the larger is likelier right.
        [
            unmatched[place]
            for place in sorted(
                unmatched,
                key=lambda at: (
                    first_of(unmatched[at]).op == "join",
                    ages[at],
                    -len(unmatched[at]),
                ),
            )
        ],
        list(history.values()),
    )


def first_of(meeting: Meeting) -> Operation:
    return next(iter(meeting.values()))


def waits_of(dump: Dump) -> list[Operation]:
    return [each for each in dump.unfinished if each.seq is None]


def _terms(operation: Operation) -> dict[str, object]:
    """What the other members must agree with."""
    terms = dict(operation.traits)
    if operation.op in FREE_ROWS and "shape" in terms:
        terms["shape"] = terms["shape"][1:]
    if operation.op in ("send", "receive"):
        terms |= {"operation": "send", "root": None}
    return terms


def difference(meeting: Meeting) -> str | None:
    """The first trait in which the ranks differ."""
    first, *others = map(_terms, meeting.values())
    for trait in TRAITS.values():
        if any(other.get(trait) != first.get(trait) for other in others):
            return trait
    return None


def are_permuted(meetings: list[Meeting]) -> bool:
    """Whether all ranks submitted the same operations to these meetings, in whatever order."""
    submitted: dict[int, Counter[str]] = defaultdict(Counter)
    for meeting in meetings:
        for rank, operation in meeting.items():
            submitted[rank][repr((operation.name, _terms(operation)))] += 1
    first, *others = submitted.values()
    return all(other == first for other in others)
