"""The page's plots. Widths are percentages, so they fit any screen and text keeps its size."""

import itertools
import math
from collections.abc import Iterable

from roundel_launcher.commands.report.figures import PERIODS, Bandwidth, Figures, RankFigures
from roundel_launcher.commands.report.formatting import bytes_text, rate_text, time_text
from roundel_launcher.commands.report.markup import Markup, tag
from roundel_launcher.commands.report.timeline import COLLECTIVES

MOST_RANKS = 16
ROW, BAR, AXIS, CURVES = 28, 20, 24, 240  # Heights in pixels.
BUDGET_PARTS = {
    "computing": "Computing",
    "hidden": "Computing, with a transfer hidden",
    "exposed": "Blocked by a transfer",
    "waiting": "Blocked, waiting for peers",
    "negotiating": "Blocked, negotiating",
}


def lateness(figures: Figures) -> Markup:
    def row(each: RankFigures) -> Iterable[Markup]:
        share = each.behind / figures.duration
        tip = f"behind for {time_text(each.behind)}, last in {each.last_share:.0%} of operations"
        yield _bar(0.0, share, "waiting" if each in figures.stragglers else "punctual", tip)
        is_inside = share > 0.7
        yield tag(
            "text",
            time_text(each.behind),
            x=share,
            dx=-6 if is_inside else 6,
            y=BAR // 2,
            class_="value inside" if is_inside else "value",
        )

    return _rows(figures, [row(each) for each in _shown(figures)], _percent_axis())


def lateness_over_time(figures: Figures) -> Markup:
    def row(each: RankFigures) -> Iterable[Markup]:
        yield tag("rect", width=1.0, height=BAR, class_="track")
        for period, share in enumerate(each.behind_by_period):
            if share >= 0.01:
                yield tag(
                    "rect",
                    x=period / PERIODS,
                    width=1 / PERIODS,
                    height=BAR,
                    opacity=share,
                    class_="waiting",
                )

    axis = {share: time_text(share * figures.duration) for share in (0.5, 1.0)}
    return _rows(figures, [row(each) for each in _shown(figures)], {0.0: "0"} | axis)


def budgets(figures: Figures) -> Markup:
    def row(each: RankFigures) -> Iterable[Markup]:
        left = 0.0
        for part, time in vars(each.budget).items():
            share = time / figures.duration
            yield _bar(left, share, part, f"{BUDGET_PARTS[part]}: {time_text(time)}, {share:.0%}")
            left += share

    plot = _rows(figures, [row(each) for each in _shown(figures)], _percent_axis())
    return tag("div", plot, _legend(BUDGET_PARTS))


def bandwidths(points: list[Bandwidth]) -> Markup:
    """Both axes are logarithmic."""
    sizes = _ticks([math.log2(each.size) for each in points], 4)
    rates = _ticks([math.log10(each.rate) for each in points], 6)

    def x(exponent: float) -> float:
        return (exponent - sizes[0]) / (sizes[-1] - sizes[0])

    def y(exponent: float) -> int:
        return round(CURVES * (rates[-1] - exponent) / (rates[-1] - rates[0]))

    shapes = _axis({x(tick): bytes_text(2**tick) for tick in sizes}, CURVES)
    for tick in rates:
        shapes.append(tag("line", x2=1.0, y1=y(tick), y2=y(tick), class_="grid"))
        shapes.append(tag("text", rate_text(10**tick), x=-8, y=y(tick), class_="label"))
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


def _ticks(exponents: list[float], most_steps: int) -> list[int]:
    low = math.floor(min(exponents))
    span = max(math.ceil(max(exponents)) - low, 1)
    step = math.ceil(span / most_steps)
    return list(range(low, low + span + step, step))


def _shown(figures: Figures) -> list[RankFigures]:
    return sorted(figures.ranks[:MOST_RANKS], key=lambda each: each.rank)


def _percent_axis() -> dict[float, str]:
    return {quarter / 4: f"{quarter / 4:.0%}" for quarter in range(5)}


def _bar(left: float, width: float, colour: str, tip: str) -> Markup:
    return tag("rect", tag("title", tip), x=left, width=width, height=BAR, class_=colour)


def _axis(ticks: dict[float, str], height: int) -> list[Markup]:
    return [
        shape
        for x, text in ticks.items()
        for shape in (
            tag("line", x1=x, x2=x, y2=height, class_="grid"),
            tag("text", text, x=x, y=height + AXIS // 2 + 2, class_="tick"),
        )
    ]


def _rows(figures: Figures, rows: list[Iterable[Markup]], ticks: dict[float, str]) -> Markup:
    shapes = _axis(ticks, ROW * len(rows))
    for index, (each, row) in enumerate(zip(_shown(figures), rows, strict=True)):
        name = tag(
            "text",
            f"rank {each.rank}",
            tag("title", each.title[:100]),
            x=-8,
            y=BAR // 2,
            class_="label",
        )
        shapes.append(
            tag("g", name, *row, transform=f"translate(0 {index * ROW + (ROW - BAR) // 2})")
        )
    return _plot(shapes, ROW * len(rows))


def _plot(shapes: list[Markup], height: int) -> Markup:
    return tag(
        "div", tag("svg", *shapes, width=1.0, height=height + AXIS, role="img"), class_="plot"
    )


def _legend(entries: dict[str, str]) -> Markup:
    items = (tag("li", tag("i", class_=colour), text) for colour, text in entries.items())
    return tag("ul", *items, class_="legend")
