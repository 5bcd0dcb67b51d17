"""Formats figures as Markdown, which `./dev bench` puts into the performance page."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first column holds text, and the others numbers."""
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    lines.insert(1, "|---|" + "---:|" * (len(header) - 1))
    return "\n".join(lines)


def number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def duration(seconds: float) -> str:
    return f"{number(seconds * 1e6)} µs" if seconds < 1e-3 else f"{number(seconds * 1e3)} ms"


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def lead(ratio: float) -> str:
    """The peer's time divided by Roundel's. A loss is bold."""
    return f"**{ratio:.2f}**" if ratio < 0.995 else number(ratio)
