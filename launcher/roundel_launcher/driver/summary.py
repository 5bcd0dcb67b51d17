"""The last lines of a job that failed or was stopped."""

import collections
import itertools
import re
import signal
from collections.abc import Iterable, Sequence

from roundel_launcher.common.text import printable
from roundel_launcher.driver.result import NodeFailure, RankResult, RunResult

MAX_GROUPS = 6
MAX_RANGES = 8
MAX_NOTES = 4
MAX_LINES = 40
MAX_LINE_LENGTH = 500


def of_failure(result: RunResult) -> list[str]:
    """The first cause, then what became of the other ranks, then their notes."""
    cause = result.first_cause()
    assert cause is not None
    alike = result.with_same_error(cause) if isinstance(cause, RankResult) else []
    if isinstance(cause, NodeFailure):
        lines = [f"the job failed: {cause.host}: {cause.text}"]
    elif cause is result.missing_init:
        lines = [f"the job failed: {cause} {cause.exit_text()} without calling init"]
    elif len(alike) > 1 and cause.error:
        # Which of them was first is chance, and naming it would mislead.
        who = _ranks([rank.rank for rank in alike])
        lines = [f"the job failed: {who} had this error:", *_quoted(cause.error.text)]
    else:
        lines = _cause(cause, result.accusers().get(cause, []))
    failures = [f"{m.host}: {m.text}" for m in result.node_failures if m is not cause]
    lines += _at_most(MAX_GROUPS, failures)
    named = {cause, *alike}
    return _with_others(
        lines, result, [rank for rank in result.ranks.values() if rank not in named]
    )


def of_notes(result: RunResult) -> list[str]:
    """All there is to say of a job that the user has interrupted."""
    return _at_most(MAX_NOTES, list(result.notes))


def of_preemption(result: RunResult, number: int, grace: float) -> list[str]:
    line = f"the job was asked to stop by {signal.Signals(number).name}"
    if result.running():
        line += f", with {grace:g} s to do so (--grace-period)"
    return _with_others([line], result, result.ranks.values())


def render(lines: Iterable[str]) -> str:
    """The lines quote ranks and other hosts, whose text must not control the terminal."""
    spaced = (re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", line) for line in lines)
    cut = (line[:MAX_LINE_LENGTH] + "..." * (len(line) > MAX_LINE_LENGTH) for line in spaced)
    return "".join(f"roundel: {printable(line)}\n" for line in cut)


def _cause(rank: RankResult, accusers: Sequence[RankResult]) -> list[str]:
    who = f"the job failed: {rank}"
    has_exited = rank.has_ended and not rank.was_signalled
    if rank.error and not (rank.has_lost_peer and accusers):
        end = f", and {rank.exit_text()}" if has_exited else ""
        return [f"{who} had this error{end}:", *_quoted(rank.error.text)]
    if rank.has_failed and not rank.has_lost_peer:
        return [f"{who} {rank.exit_text()}"]
    number, error = next((accuser.rank, accuser.error) for accuser in accusers if accuser.error)
    if has_exited and not rank.has_lost_peer:
        what = f"{rank.exit_text()} while other ranks needed it"
    elif rank.is_stopped:
        what = "froze: its process was stopped by a signal"
    elif error.kind == "exited":  # Its process may be held up in MPI_Finalize.
        what = "left the job while other ranks needed it"
    else:
        what = "was still running, but the others lost it"
    return [f"{who} {what}. Rank {number} saw:", *_quoted(error.text)]


def _with_others(lines: list[str], result: RunResult, others: Iterable[RankResult]) -> list[str]:
    lost = result.lost_hosts()
    groups = collections.defaultdict(list)
    for rank in others:
        is_cut_off = rank.host in lost and not rank.has_ended
        groups["out of reach" if is_cut_off else _outcome(rank)].append(rank.rank)
    outcomes = [f"{_ranks(ranks)}: {outcome}" for outcome, ranks in groups.items()]
    return lines + _at_most(MAX_GROUPS, outcomes) + of_notes(result)


def _outcome(rank: RankResult) -> str:
    if rank.pid is None:
        return "not started"
    if not rank.has_ended:
        end = "killed by the launcher"
    elif rank.was_signalled and rank.code:
        end = "ended by the launcher"
    else:
        end = rank.exit_text().removeprefix("was ")
    if rank.error is None:
        return end
    if culprit := rank.error.culprit:
        return f"lost rank {culprit.rank}, then {end}"
    if rank.has_lost_peer:
        return f"lost a peer, then {end}"
    first_line = rank.error.text.partition("\n")[0]
    return f"{end}, after: {first_line}"


def _ranks(numbers: Sequence[int]) -> str:
    """Such as "ranks 0-2, 5"."""
    ranges = []
    for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    if len(ranges) > MAX_RANGES:
        return f"{len(numbers)} ranks ({', '.join(ranges[:MAX_RANGES])}, ...)"
    return ("ranks " if len(numbers) > 1 else "rank ") + ", ".join(ranges)


def _quoted(text: str) -> list[str]:
    """Keeps both ends, since a traceback's error is last and a listing's subject is first."""
    lines, half = text.splitlines(), MAX_LINES // 2
    if len(lines) > MAX_LINES + 1:
        lines[half:-half] = [f"... {len(lines) - MAX_LINES} more lines ..."]
    return [f"    {line}" for line in lines]


def _at_most(count: int, lines: list[str]) -> list[str]:
    if len(lines) <= count + 1:
        return lines
    return [*lines[:count], f"... and {len(lines) - count} more lines like these"]
