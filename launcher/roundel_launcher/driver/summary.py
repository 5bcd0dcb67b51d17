"""The words that close a job which did not simply succeed."""

import collections
import itertools
import re
import signal
from collections.abc import Iterable, Sequence

from roundel_launcher.driver.result import Fate, Fates, Mishap

MOST_GROUPS = 6
MOST_RANGES = 8
MOST_NOTES = 4
MOST_LINES = 40
LONGEST_LINE = 500


def of_failure(fates: Fates) -> str:
    """The first cause, then what became of the other ranks, then their notes."""
    cause = fates.first_cause()
    assert cause is not None
    alike = fates.with_the_error_of(cause) if isinstance(cause, Fate) else []
    if isinstance(cause, Mishap):
        lines = [f"the job failed: {cause.host}: {cause.text}"]
    elif cause is fates.absentee:
        lines = [f"the job failed: {cause} {cause.exit_text()} without calling init"]
    elif len(alike) > 1 and cause.report:
        # Which of them was first is chance, and naming it would send the reader the wrong way.
        who = _ranks([fate.rank for fate in alike])
        lines = [f"the job failed: {who} had this error:", *_quoted(cause.report.text)]
    else:
        lines = _cause(cause, fates.witnesses().get(cause, []))
    mishaps = [f"{m.host}: {m.text}" for m in fates.mishaps if m is not cause]
    lines += _at_most(MOST_GROUPS, mishaps)
    told = {cause, *alike}
    return _closed(lines, fates, [fate for fate in fates.of.values() if fate not in told])


def of_notes(fates: Fates) -> str:
    """All there is to say of a job that the user has interrupted."""
    return of_lines(_at_most(MOST_NOTES, list(fates.notes)))


def of_preemption(fates: Fates, number: int, grace: float) -> str:
    line = f"the job was asked to stop by {signal.Signals(number).name}"
    if fates.running():
        line += f", with {grace:g} s to do so (--grace-period)"
    return _closed([line], fates, fates.of.values())


def of_lines(lines: Iterable[str]) -> str:
    return "".join(f"roundel: {_printable(line)}\n" for line in lines)


def _cause(fate: Fate, witnesses: Sequence[Fate]) -> list[str]:
    who = f"the job failed: {fate}"
    has_exited = fate.has_ended and not fate.was_signalled
    if fate.report and not (fate.is_victim and witnesses):
        end = f", and {fate.exit_text()}" if has_exited else ""
        return [f"{who} had this error{end}:", *_quoted(fate.report.text)]
    if fate.has_failed and not fate.is_victim:
        return [f"{who} {fate.exit_text()}"]
    rank, report = next((witness.rank, witness.report) for witness in witnesses if witness.report)
    if has_exited and not fate.is_victim:
        what = f"{fate.exit_text()} while other ranks needed it"
    elif fate.is_stopped:
        what = "froze: its process was stopped by a signal"
    elif report.kind == "exited":  # Its process may be held up in MPI_Finalize.
        what = "left the job while other ranks needed it"
    else:
        what = "was still running, but the others lost it"
    return [f"{who} {what}. Rank {rank} saw:", *_quoted(report.text)]


def _closed(lines: list[str], fates: Fates, others: Iterable[Fate]) -> str:
    lost = fates.lost_hosts()
    groups = collections.defaultdict(list)
    for fate in others:
        is_cut_off = fate.host in lost and not fate.has_ended
        groups["out of reach" if is_cut_off else _story(fate)].append(fate.rank)
    stories = [f"{_ranks(ranks)}: {story}" for story, ranks in groups.items()]
    lines += _at_most(MOST_GROUPS, stories) + _at_most(MOST_NOTES, list(fates.notes))
    return of_lines(lines)


def _story(fate: Fate) -> str:
    if fate.pid is None:
        return "not started"
    if not fate.has_ended:
        end = "killed by the launcher"
    elif fate.was_signalled and fate.code:
        end = "ended by the launcher"
    else:
        end = fate.exit_text().removeprefix("was ")
    if fate.report is None:
        return end
    if culprit := fate.report.culprit:
        return f"lost rank {culprit.rank}, then {end}"
    if fate.is_victim:
        return f"lost a peer, then {end}"
    first_line = fate.report.text.partition("\n")[0]
    return f"{end}, after: {first_line}"


def _ranks(numbers: Sequence[int]) -> str:
    """Such as "ranks 0-2, 5"."""
    ranges = []
    for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    if len(ranges) > MOST_RANGES:
        return f"{len(numbers)} ranks ({', '.join(ranges[:MOST_RANGES])}, ...)"
    return ("ranks " if len(numbers) > 1 else "rank ") + ", ".join(ranges)


def _quoted(text: str) -> list[str]:
    """A traceback's point is at its end, and a listing's at its start."""
    lines, half = text.splitlines(), MOST_LINES // 2
    if len(lines) > MOST_LINES + 1:
        lines[half:-half] = [f"... {len(lines) - MOST_LINES} more lines ..."]
    return [f"    {line}" for line in lines]


def _at_most(count: int, lines: list[str]) -> list[str]:
    if len(lines) <= count + 1:
        return lines
    return [*lines[:count], f"... and {len(lines) - count} more lines like these"]


def _printable(line: str) -> str:
    """A rank's text must not steer the terminal."""
    line = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", line)
    return line if len(line) <= LONGEST_LINE else line[:LONGEST_LINE] + "..."
