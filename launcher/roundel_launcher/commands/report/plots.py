"""The page's SVG plots. Widths are percentages, so they fit any screen without scaling text."""

import itertools
import math
from collections.abc import Callable, Iterable
from xml.etree.ElementTree import Element

from roundel_launcher.commands.report.figures import PERIODS, Bandwidth, Figures, RankFigures
from roundel_launcher.commands.report.formatting import bytes_text, rate_text, time_text
from roundel_launcher.commands.report.markup import tag
from roundel_launcher.commands.report.steps import Step, mean_breakdown
from roundel_launcher.commands.report.timeline import COLLECTIVES

MAX_RANKS = 16
MAX_COLUMNS = 80
ROW, BAR, AXIS, CURVES = 28, 20, 24, 240  # Heights in pixels.
PERCENT_AXIS = {quarter / 4: f"{quarter / 4:.0%}" for quarter in range(5)}
BREAKDOWN_LABELS = {
    "computing": "Computing",
    "hidden": "Computing, with a transfer hidden",
    "exposed": "Blocked by a transfer",
    "waiting": "Blocked, waiting for peers",
    "negotiating": "Blocked, negotiating",
}


def step_times(steps: list[Step]) -> Element:
    """A column for each step, or for each run of steps if there are many."""
    length = math.ceil(len(steps) / MAX_COLUMNS)
    runs = [steps[first : first + length] for first in range(0, len(steps), length)]
    columns = [mean_breakdown(run) for run in runs]
    ticks = _round_ticks(max(1.0, *(column.total() for column in columns)))
    width = 1 / len(runs)

    def y(time: float) -> int:
        return round(CURVES * (1 - time / ticks[-1]))

    shapes = [shape for tick in ticks for shape in _level(y(tick), time_text(tick))]
    for index, (run, column) in enumerate(zip(runs, columns, strict=True)):
        name = f"step {run[0].number:,}" + (f" to {run[-1].number:,}" if len(run) > 1 else "")
        below = 0.0
        for part, time in vars(column).items():
            tip = tag("title", f"{name}. {BREAKDOWN_LABELS[part]}: {time_text(time)}")
            top, bottom = y(below + time), y(below)
            place = {"x": (index + 0.1) * width, "width": 0.8 * width, "y": top}
            shapes.append(tag("rect", tip, **place, height=bottom - top, class_=part))
            below += time
        if index % math.ceil(len(runs) / 5) == 0:
            shapes.append(_tick_label((index + 0.5) * width, f"{run[0].number:,}", CURVES))
    return tag("div", _plot(shapes, CURVES), _legend(BREAKDOWN_LABELS))


def lateness(figures: Figures) -> Element:
    def row(each: RankFigures) -> Iterable[Element]:
        share = each.behind / figures.duration
        tip = f"behind for {time_text(each.behind)}, last in {each.last_share:.0%} of operations"
        yield _bar(0.0, share, "waiting" if each in figures.stragglers else "punctual", tip)
        dx, style = (-6, "value inside") if share > 0.7 else (6, "value")
        yield tag("text", time_text(each.behind), x=share, dx=dx, y=BAR // 2, class_=style)

    return _rows(figures, row, PERCENT_AXIS)


def lateness_over_time(figures: Figures) -> Element:
    def row(each: RankFigures) -> Iterable[Element]:
        yield tag("rect", width=1.0, height=BAR, class_="track")
        for period, share in enumerate(each.behind_by_period):
            if share >= 0.01:
                x, width = period / PERIODS, 1 / PERIODS
                yield tag("rect", x=x, width=width, height=BAR, opacity=share, class_="waiting")

    axis = {share: time_text(share * figures.duration) for share in (0.5, 1.0)}
    return _rows(figures, row, {0.0: "0"} | axis)


def breakdowns(figures: Figures) -> Element:
    def row(each: RankFigures) -> Iterable[Element]:
        left = 0.0
        for part, time in vars(each.breakdown).items():
            share = time / figures.duration
            yield _bar(
                left, share, part, f"{BREAKDOWN_LABELS[part]}: {time_text(time)}, {share:.0%}"
            )
            left += share

    plot = _rows(figures, row, PERCENT_AXIS)
    return tag("div", plot, _legend(BREAKDOWN_LABELS))


def bandwidths(points: list[Bandwidth]) -> Element:
    """Both axes are logarithmic."""
    sizes = _ticks([math.log2(each.size) for each in points], 4)
    rates = _ticks([math.log10(each.rate) for each in points], 6)

    def x(exponent: float) -> float:
        return (exponent - sizes[0]) / (sizes[-1] - sizes[0])

    def y(exponent: float) -> int:
        return round(CURVES * (rates[-1] - exponent) / (rates[-1] - rates[0]))

    shapes = _axis({x(tick): bytes_text(2**tick) for tick in sizes}, CURVES)
    for tick in rates:
        shapes += _level(y(tick), rate_text(10**tick))
    legend = {}
    for collective, curve in itertools.groupby(points, lambda each: each.collective):
        places = {(x(math.log2(each.size)), y(math.log10(each.rate))): each for each in curve}
        lines = [
            tag("line", x1=x1, y1=y1, x2=x2, y2=y2)
            for (x1, y1), (x2, y2) in itertools.pairwise(places)
        ]
        dots = [
            tag("circle", tag("title", _tip(each)), cx=cx, cy=cy, r=4)
            for (cx, cy), each in places.items()
        ]
        colour = f"series{COLLECTIVES.index(collective)}"
        shapes.append(tag("g", *lines, *dots, class_=f"curve {colour}"))
        legend[colour] = collective
    return tag("div", _plot(shapes, CURVES), _legend(legend))


def _tip(point: Bandwidth) -> str:
    return f"{point.collective} of {bytes_text(point.size)}: {rate_text(point.rate)}"


def _ticks(exponents: list[float], max_steps: int) -> list[int]:
    low = math.floor(min(exponents))
    span = max(math.ceil(max(exponents)) - low, 1)
    step = math.ceil(span / max_steps)
    return list(range(low, low + span + step, step))


def _round_ticks(highest: float) -> list[float]:
    """At most five equal intervals from 0, of a round length, that reach `highest`."""
    unit = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if 5 * unit * factor >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]


def _level(y: int, text: str) -> list[Element]:
    line = tag("line", x2=1.0, y1=y, y2=y, class_="grid")
    return [line, tag("text", text, x=-8, y=y, class_="label")]


def _tick_label(x: float, text: str, height: int) -> Element:
    return tag("text", text, x=x, y=height + AXIS // 2 + 2, class_="tick")


def _bar(left: float, width: float, colour: str, tip: str) -> Element:
    return tag("rect", tag("title", tip), x=left, width=width, height=BAR, class_=colour)


def _axis(ticks: dict[float, str], height: int) -> list[Element]:
    shapes = []
    for x, text in ticks.items():
        shapes.append(tag("line", x1=x, x2=x, y2=height, class_="grid"))
        shapes.append(_tick_label(x, text, height))
    return shapes


def _rows(
    figures: Figures, row: Callable[[RankFigures], Iterable[Element]], ticks: dict[float, str]
) -> Element:
    """A plot with one labelled row for each of the ranks that were most behind."""
    shown = sorted(figures.ranks[:MAX_RANKS], key=lambda each: each.rank)
    shapes = _axis(ticks, ROW * len(shown))
    for index, each in enumerate(shown):
        tip = tag("title", each.title[:100])
        name = tag("text", f"rank {each.rank}", tip, x=-8, y=BAR // 2, class_="label")
        top = index * ROW + (ROW - BAR) // 2
        shapes.append(tag("g", name, *row(each), transform=f"translate(0 {top})"))
    return _plot(shapes, ROW * len(shown))


def _plot(shapes: list[Element], height: int) -> Element:
    svg = tag("svg", *shapes, width=1.0, height=height + AXIS, role="img")
    return tag("div", svg, class_="plot")


def _legend(entries: dict[str, str]) -> Element:
    items = (
        tag("li", tag("i", class_=colour), tag("span", text)) for colour, text in entries.items()
    )
    return tag("ul", *items, class_="legend")
