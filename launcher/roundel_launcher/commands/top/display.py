"""Lays out the ranks' counters, so that a job of any size fits on one screen."""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from roundel_launcher.commands.live import wording
from roundel_launcher.commands.live.client import Json
from roundel_launcher.commands.report.formatting import ranks_text, rate_text, time_text
from roundel_launcher.common.text import counted, printable

PIPE_WIDTH = 120
LEAST_HEIGHT = 20

_BAR_WIDTH = 8
_MAP_LABEL_WIDTH = 6
_MAX_MAP_LINES = 16
# Below these widths, the table leaves out two figures, and then the host and the activity.
_FULL_TABLE_WIDTH, _SHORT_TABLE_WIDTH = 72, 48
_STRAGGLER, _SILENT, _WAITING = "bold red", "bold magenta", "yellow"


class _Symbols(NamedTuple):
    bar: str
    shades: str  # A rank's share of time spent waiting, from none to all.


_UNICODE, _ASCII = _Symbols("■", "▁▂▃▄▅▆▇█"), _Symbols("#", "_.:-=+*#")


def render(jobs: list[Json], width: int, height: int, encoding: str = "utf-8") -> RenderableType:
    if not jobs:
        return _line("The job has ended, or is changing its ranks. Press q to quit.")
    symbols = _UNICODE if encoding.startswith("utf") else _ASCII
    parts: list[RenderableType] = []
    for job in jobs:
        parts += [*_render_job(job, width, (height + 1) // len(jobs) - 1, symbols), Text()]
    return Group(*parts[:-1])


def _render_job(job: Json, width: int, height: int, symbols: _Symbols) -> list[RenderableType]:
    ranks = job["ranks"]
    lines = [_line(wording.job_title(job), "bold"), *_summary(job), Text()]
    if len(lines) + 1 + len(ranks) <= height:
        return [*lines, _table(ranks, width, symbols)]
    lines += _map(ranks, width, min((height - len(lines)) // 2 - 1, _MAX_MAP_LINES), symbols)
    listed = sorted(ranks, key=_urgency)[: max(height - len(lines) - 2, 1)]
    rest = f"{counted(len(ranks) - len(listed), 'more rank')}; --all lists them"
    return [*lines, _table(listed, width, symbols), _line(rest, "dim")]


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style, no_wrap=True, overflow="ellipsis")


def _urgency(rank: Json) -> tuple[bool, bool, float]:
    """Silent ranks come first, then stragglers, and then the ranks that wait least."""
    return rank["answered"], not rank.get("is_straggler"), rank.get("waiting_share", 0)


def _summary(job: Json) -> list[Text]:
    if job["size"] is None:
        return [_line(wording.NO_LOCAL_ANSWER, _SILENT)]
    answered = [rank for rank in job["ranks"] if rank["answered"]]
    lines = [_line(_progress(answered)), _stragglers(answered)] if answered else []
    if silent := [rank for rank in job["ranks"] if not rank["answered"]]:
        lines.append(_line(f"No answer: {_ranks_and_hosts(silent)}", _SILENT))
    return lines


def _median(ranks: list[Json], key: str) -> float:
    return float(statistics.median_high(rank[key] for rank in ranks))


def _progress(ranks: list[Json]) -> str:
    parts = [f"Up {wording.duration_text(_median(ranks, 'uptime_seconds'))}"]
    if steps := _median(ranks, "steps"):
        parts.append(f"step {steps:,.0f}")
    if rate := _median(ranks, "steps_per_second"):
        parts.append(f"{time_text(1e6 / rate)} a step")
    parts.append(f"{rate_text(sum(rank['bytes_per_second'] for rank in ranks))} in all")
    return ", ".join(parts)


def _stragglers(ranks: list[Json]) -> Text:
    usual = f"the median rank waits {_median(ranks, 'waiting_share'):.0%} of the time"
    if slow := [rank for rank in ranks if rank["is_straggler"]]:
        return _line(f"Straggler: {_ranks_and_hosts(slow)}; {usual}", _STRAGGLER)
    return _line(f"No straggler; {usual}")


def _ranks_and_hosts(ranks: list[Json]) -> str:
    hosts = list(dict.fromkeys(rank["host"] for rank in ranks))
    where = " and ".join(hosts) if len(hosts) <= 2 else counted(len(hosts), "host")
    return f"{ranks_text(rank['rank'] for rank in ranks)} on {where}"


def _map(ranks: list[Json], width: int, max_lines: int, symbols: _Symbols) -> list[Text]:
    """One character for each rank, or for the most urgent of several where room is short."""
    if max_lines < 1:
        return []
    columns = 2 ** int(math.log2(max(width - _MAP_LABEL_WIDTH - 1, 1)))
    per_cell = 2 ** math.ceil(math.log2(math.ceil(len(ranks) / (columns * max_lines))))
    cells = [min(ranks[i : i + per_cell], key=_urgency) for i in range(0, len(ranks), per_cell)]
    unit = "rank" if per_cell == 1 else f"{per_cell} ranks"
    scale = f"{symbols.shades[0]} never, {symbols.shades[-1]} always"
    lines = [_line(f"Waiting, by {unit}: {scale}, S straggler, ? no answer", "dim")]
    for first in range(0, len(cells), columns):
        line = _line("").append(f"{first * per_cell:>{_MAP_LABEL_WIDTH}} ", "dim")
        for rank in cells[first : first + columns]:
            line.append(*_map_cell(rank, symbols.shades))
        lines.append(line)
    return [*lines, Text()]


def _map_cell(rank: Json, shades: str) -> tuple[str, str]:
    if not rank["answered"]:
        return "?", f"{_SILENT} reverse"
    if rank["is_straggler"]:
        return "S", f"{_STRAGGLER} reverse"
    return shades[round(rank["waiting_share"] * (len(shades) - 1))], _WAITING


def _rate(per_second: float) -> str:
    return f"{per_second:,.{0 if per_second >= 100 else 1 if per_second >= 10 else 2}f}"


def _activity(rank: Json) -> str:
    if not rank["operations"]:
        return "the program"
    (oldest,) = rank["operations"]
    state = "transfer of" if oldest["state"] == "running" else "wait for"
    seconds = wording.seconds_since(rank, oldest["submitted"])
    age = f"{wording.duration_text(seconds)} " if seconds >= 1 else ""
    return f"{age}{state} {wording.operation_label(oldest)}"


_FIGURES: dict[str, Callable[[Json], str]] = {
    "Steps/s": lambda rank: _rate(rank["steps_per_second"]) if rank["steps"] else "-",
    "Ops/s": lambda rank: _rate(rank["operations_per_second"]),
    "Bandwidth": lambda rank: rate_text(rank["bytes_per_second"]),
    "Waiting": lambda rank: f"{rank['waiting_share']:.0%}",
}


def _table(ranks: list[Json], width: int, symbols: _Symbols) -> Table:
    columns = [
        Column("Rank", justify="right"),
        Column("Host", max_width=max(width // 6, 8)),
        *(Column(heading, justify="right") for heading in _FIGURES),
        Column("", width=len("straggler")),
        Column("Now in", ratio=1),
    ]
    left_out = ["Ops/s", "Bandwidth"] if width < _FULL_TABLE_WIDTH else []
    left_out += ["Host", "Now in"] if width < _SHORT_TABLE_WIDTH else []
    columns = [column for column in columns if column.header not in left_out]
    table = Table(
        *columns,
        box=None,
        padding=(0, 1 if width < 100 else 2, 0, 0),
        expand="Now in" not in left_out,
        header_style="bold",
    )
    for rank in ranks:
        cells, style = _cells(rank, symbols.bar)
        table.add_row(*(_line(cells.get(str(each.header), "")) for each in columns), style=style)
    return table


def _cells(rank: Json, bar: str) -> tuple[dict[str, str], str]:
    """A row's texts by their columns' headings, and its style."""
    cells = {"Rank": str(rank["rank"]), "Host": rank["host"]}
    if not rank["answered"]:
        return cells | {"": "no answer"}, _SILENT
    cells |= {heading: figure(rank) for heading, figure in _FIGURES.items()}
    cells["Now in"] = _activity(rank)
    if rank["is_straggler"]:
        return cells | {"": "straggler"}, _STRAGGLER
    return cells | {"": bar * round(rank["waiting_share"] * _BAR_WIDTH)}, ""
