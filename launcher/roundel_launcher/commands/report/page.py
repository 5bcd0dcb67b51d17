"""Renders a timeline's figures as a self-contained HTML page."""

from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from roundel_launcher.commands.report import plots, summary
from roundel_launcher.commands.report.figures import Figures
from roundel_launcher.commands.report.markup import tag

HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
"""


def render(figures: Figures, title: str) -> str:
    cards = (
        tag("div", tag("h2", each.topic), tag("strong", each.value), tag("p", each.detail))
        for each in summary.headlines(figures)
    )
    body = tag(
        "main",
        tag(
            "header",
            tag("p", "Roundel timeline", class_="kicker"),
            tag("h1", title),
            tag("p", summary.overview(figures)),
        ),
        *(tag("p", text, class_="caveat") for text in summary.caveats(figures)),
        tag("div", *cards, class_="cards"),
        *([_steps(figures)] if figures.steps else []),
        _lateness(figures),
        _overlap(figures),
        *([_bandwidth(figures)] if figures.bandwidths else []),
    )
    style = Element("style")
    style.text = files(__package__).joinpath("page.css").read_text()
    parts = tag("title", f"{title} - Roundel"), style, body
    return HEAD + "\n".join(tostring(part, "unicode", "html") for part in parts) + "\n</html>\n"


def _steps(figures: Figures) -> Element:
    note = "From one optimizer step to the next, as the mean over the ranks."
    if len(figures.steps) > plots.MAX_COLUMNS:
        note += " Each column is the mean of several steps."
    return tag(
        "section",
        tag("h2", "Steps"),
        tag("p", note),
        plots.step_times(figures.steps),
        tag("div", _table(summary.step_table(figures)), class_="wide"),
    )


def _lateness(figures: Figures) -> Element:
    delays = [
        tag("h3", "The operations with the longest waits"),
        _table(summary.delay_table(figures)),
    ]
    return tag(
        "section",
        tag("h2", "Who kept the others waiting"),
        _note("A rank is behind while a peer has submitted an operation that it has not.", figures),
        plots.lateness(figures),
        tag("h3", "When it was behind"),
        plots.lateness_over_time(figures),
        *(delays if figures.delays else []),
    )


def _overlap(figures: Figures) -> Element:
    return tag(
        "section",
        tag("h2", "Where the time went"),
        _note(
            "A transfer is hidden while the program is not blocked in a call to Roundel.", figures
        ),
        plots.breakdowns(figures),
    )


def _bandwidth(figures: Figures) -> Element:
    return tag(
        "section",
        tag("h2", "Bandwidth by size"),
        tag("p", "The median of a rank's input divided by its transfer's time, after fusion."),
        plots.bandwidths(figures.bandwidths),
        _table(summary.bandwidth_table(figures)),
    )


def _note(text: str, figures: Figures) -> Element:
    return tag("p", " ".join([text, *summary.selection(plots.MAX_RANKS, figures)]))


def _table(table: summary.Table) -> Element:
    rows = (
        tag("tr", *(tag("td" if index else "th", cell) for cell in row))
        for index, row in enumerate(table)
    )
    return tag("table", *rows)
