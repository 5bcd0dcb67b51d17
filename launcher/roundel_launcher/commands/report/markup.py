"""Builds HTML and SVG, such that text stays text."""

import html

from roundel_launcher.common.text import printable


class Markup(str):
    """Goes into the page as it is. Any other string is escaped."""


def tag(name: str, *children: str, **attributes: object) -> Markup:
    """An element. A float is written as a percentage of the plot, and `class_` as `class`."""
    opening = name
    for key, value in attributes.items():
        text = f"{value * 100:.2f}%" if isinstance(value, float) else str(value)
        opening += f' {key.rstrip("_").replace("_", "-")}="{_escaped(text)}"'
    return Markup(f"<{opening}>{''.join(map(_escaped, children))}</{name}>")


def _escaped(text: str) -> str:
    return text if isinstance(text, Markup) else html.escape(printable(text))
