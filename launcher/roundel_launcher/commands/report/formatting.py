"""Numbers, ranks and users' text, as a report writes them."""

import itertools
from collections.abc import Iterable

MOST_RUNS = 6


def shortened(text: str, limit: int = 100) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[3 - limit // 2 :]}"


def ranks_text(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0-6, 9". It stays short however many there are."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run]
        for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    text = ", ".join(
        f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run))
        for run in runs[:MOST_RUNS]
    )
    if rest := sum(map(len, runs[MOST_RUNS:])):
        text += f" and {rest:,} more"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def _scaled(value: float, step: int, units: list[str]) -> str:
    while value >= step - 0.5 and len(units) > 1:
        value, units = value / step, units[1:]
    return f"{value:.0f} {units[0]}" if value >= 100 else f"{value:.3g} {units[0]}"


def time_text(microseconds: float) -> str:
    return _scaled(round(microseconds, 2), 1000, ["us", "ms", "s"])


def bytes_text(size: float) -> str:
    return _scaled(size, 1024, ["B", "KiB", "MiB", "GiB", "TiB"])


def rate_text(bytes_per_second: float) -> str:
    return _scaled(bytes_per_second, 1000, ["B/s", "kB/s", "MB/s", "GB/s", "TB/s"])
