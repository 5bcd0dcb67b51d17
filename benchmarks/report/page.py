"""Rewrites the marked regions of a Markdown page, and leaves its prose alone."""

import re
from pathlib import Path


def find_region(text: str, name: str) -> tuple[int, int]:
    """Where the text between the region's two marks starts and ends."""
    opening, closing = f"<!-- bench: {name} -->", "<!-- end -->"
    found = re.search(rf"(?s){re.escape(opening)}((?:(?!<!-- bench:).)*?){closing}", text)
    if found is None:
        raise ValueError(f"the page has no region from {opening} to {closing}")
    return found.span(1)


def rewrite(page: Path, name: str, content: str) -> None:
    """The page is read each time, so that its prose can be edited during a run."""
    text = page.read_text(encoding="utf-8")
    start, end = find_region(text, name)
    page.write_text(f"{text[:start]}\n\n{content}\n\n{text[end:]}", encoding="utf-8")
