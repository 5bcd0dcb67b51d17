"""Formats numbers, ranks and lists, so that a report stays short for any number of ranks."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

MAX_RUNS = 6
MAX_LISTED = 5
MAX_MESSAGE_LINES = 12


def shortened(text: str, limit: int = 100) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[3 - limit // 2 :]}"


def ranks_text(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0-6, 9". A long list ends in "and N more"."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run]
        for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    text = ", ".join(
        f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run))
        for run in runs[:MAX_RUNS]
    )
    if rest := sum(map(len, runs[MAX_RUNS:])):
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


def truncated(items: list[str], limit: int = MAX_LISTED) -> list[str]:
    return (
        items if len(items) <= limit + 1 else [*items[:limit], f"and {len(items) - limit:,} more"]
    )


def indented(texts: list[str]) -> list[str]:
    return [f"  {text}" for text in texts]


def grouped(texts: dict[int, str]) -> list[str]:
    """One line for each distinct text, with the ranks that share it, largest group first."""
    groups = defaultdict(list)
    for rank, text in texts.items():
        groups[text].append(rank)
    ordered = sorted(groups.items(), key=lambda group: (-len(group[1]), min(group[1])))
    return indented(truncated([f"{ranks_text(ranks)}: {text}" for text, ranks in ordered]))


def quoted(message: str) -> list[str]:
    return indented(
        truncated([shortened(line, 600) for line in message.split("\n")], MAX_MESSAGE_LINES)
    )
