"""Builds the page's HTML and SVG as element trees, whose serializer escapes all text."""

from xml.etree.ElementTree import Element

from roundel_launcher.common.text import printable


def tag(name: str, *children: str | Element, **attributes: object) -> Element:
    """An element, with its text first. Floats become percentages, and `class_` becomes `class`."""
    element = Element(name)
    for key, value in attributes.items():
        element.set(key.rstrip("_"), f"{value:.2%}" if isinstance(value, float) else str(value))
    element.text = "".join(printable(child) for child in children if isinstance(child, str))
    element.extend(child for child in children if isinstance(child, Element))
    return element
