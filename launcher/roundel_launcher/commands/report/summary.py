"""Turns a timeline's figures into sentences and tables, for the terminal and the page."""

import statistics
from dataclasses import dataclass

from roundel_launcher.commands.report.figures import STRAGGLER_THRESHOLD, Figures
from roundel_launcher.commands.report.formatting import (
    bytes_text,
    ranks_text,
    rate_text,
    shortened,
    time_text,
)
from roundel_launcher.commands.report.steps import mean_breakdown
from roundel_launcher.common.text import counted, printable

MAX_RANKS = 8
MAX_SIZES = 16
MAX_STEPS = 5
_BREAKDOWN_HEADINGS = ["Computing", "Hidden", "Exposed", "Waiting", "Negotiating"]

# The first row is the heading, and the first column is text.
Table = list[list[str]]


@dataclass(frozen=True)
class Headline:
    topic: str
    value: str
    detail: str


def overview(figures: Figures) -> str:
    timeline = figures.timeline
    return (
        f"Job {shortened(timeline.job)}: {counted(timeline.size, 'rank')}, "
        f"{counted(figures.operation_count, 'operation')} in {time_text(figures.duration)}"
    )


def caveats(figures: Figures) -> list[str]:
    timeline, found = figures.timeline, []
    if silent := set(range(timeline.size)) - {each.rank for each in figures.ranks}:
        found.append(f"The timeline has no operations from {ranks_text(silent)}.")
    if timeline.truncated_at is not None:
        found.append(
            f"The timeline was full after {time_text(timeline.truncated_at)}; "
            "ROUNDEL_TIMELINE_BYTES sets its limit."
        )
    if timeline.damaged:
        found.append(f"Left out: {counted(timeline.damaged, 'event')}, cut off or damaged.")
    if timeline.gpu_launches:
        found.append(
            f"Left out: {counted(timeline.gpu_launches, 'transfer')} on GPUs, "
            "of which the timeline shows only the launch."
        )
    return found


def step_time(figures: Figures) -> Headline:
    median = statistics.median(step.breakdown.total() for step in figures.steps)
    detail = f"The median of {counted(len(figures.steps), 'step')}."
    if not figures.timeline.gpu_launches:
        mean = mean_breakdown(figures.steps)
        detail += (
            f" The average step spends {time_text(mean.exposed + mean.negotiating)} on "
            f"communication that is not hidden, and {time_text(mean.waiting)} waiting for peers."
        )
    return Headline("Step time", time_text(median), detail)


def straggler(figures: Figures) -> Headline:
    worst = figures.ranks[0]
    share = worst.behind / figures.duration
    if not figures.stragglers:
        detail = f"The ranks took turns, each behind for up to {share:.0%} of the time."
        if share < STRAGGLER_THRESHOLD:
            detail = f"No rank was behind for {STRAGGLER_THRESHOLD:.0%} of the time."
        return Headline("Straggler", "none", detail)
    return Headline(
        "Straggler",
        ranks_text(each.rank for each in figures.stragglers),
        f"Others were ahead of {shortened(worst.title)} for {time_text(worst.behind)}, "
        f"{share:.0%} of the time.",
    )


def overlap(figures: Figures) -> Headline:
    hidden = sum(each.breakdown.hidden for each in figures.ranks) / len(figures.ranks)
    moving = hidden + sum(each.breakdown.exposed for each in figures.ranks) / len(figures.ranks)
    if moving == 0:
        return Headline("Communication hidden", "unknown", "No transfer was timed.")
    return Headline(
        "Communication hidden",
        f"{hidden / moving:.0%}",
        f"Of a rank's {time_text(moving)} of transfers, {time_text(hidden)} overlapped its work.",
    )


def bandwidth(figures: Figures) -> Headline:
    if not figures.bandwidths:
        return Headline("Bandwidth", "unknown", "No transfer was timed.")
    main = max(figures.bandwidths, key=lambda each: each.size * each.count)
    detail = f"For {main.collective} of about {bytes_text(main.size)}, which moved the most data."
    return Headline("Bandwidth", rate_text(main.rate), detail)


def headlines(figures: Figures) -> list[Headline]:
    of_steps = [step_time(figures)] if figures.steps else []
    return [*of_steps, straggler(figures), overlap(figures), bandwidth(figures)]


def step_table(figures: Figures) -> Table:
    rows = [["Slowest steps", "Time", *_BREAKDOWN_HEADINGS]]
    for step in sorted(figures.steps, key=lambda step: -step.breakdown.total())[:MAX_STEPS]:
        times = step.breakdown.total(), *vars(step.breakdown).values()
        rows.append([f"{step.number:,}", *map(time_text, times)])
    return rows


def rank_table(figures: Figures) -> Table:
    rows = [["Rank", "Behind", "Last in", *_BREAKDOWN_HEADINGS]]
    for each in figures.ranks[:MAX_RANKS]:
        times = map(time_text, vars(each.breakdown).values())
        rows.append([str(each.rank), time_text(each.behind), f"{each.last_share:.0%}", *times])
    return rows


def delay_table(figures: Figures) -> Table:
    return [["Operation", "Count", "First to last", "Latest"]] + [
        [
            shortened(each.name, 60),
            f"{each.count:,}",
            time_text(each.spread),
            f"rank {each.latest_rank}",
        ]
        for each in figures.delays
    ]


def bandwidth_table(figures: Figures) -> Table:
    """Lists only the sizes that took the most time in total."""
    slowest = sorted(figures.bandwidths, key=lambda each: -each.count * each.size / each.rate)
    return [["Collective", "Size", "Transfers", "Bandwidth"]] + [
        [each.collective, bytes_text(each.size), f"{each.count:,}", rate_text(each.rate)]
        for each in figures.bandwidths
        if each in slowest[:MAX_SIZES]
    ]


def selection(shown: int, figures: Figures) -> list[str]:
    if len(figures.ranks) <= shown:
        return []
    return [f"These are the {shown} of {len(figures.ranks):,} ranks that were most behind."]


def lines(figures: Figures) -> list[str]:
    found = [overview(figures), *caveats(figures), ""]
    found += [f"{each.topic}: {each.value}. {each.detail}" for each in headlines(figures)]
    found += _aligned(step_table(figures))
    found += _aligned(rank_table(figures)) + selection(MAX_RANKS, figures)
    return found + _aligned(delay_table(figures)) + _aligned(bandwidth_table(figures))


def _aligned(table: Table) -> list[str]:
    if len(table) == 1:
        return []
    table = [list(map(printable, row)) for row in table]
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return [
        "",
        *("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in table),
    ]
