"""Lays out lines, so that a report stays short for any number of ranks."""

from collections import defaultdict

from roundel_launcher.commands.report.formatting import ranks_text, shortened

# Of anything that is listed.
MOST = 5
MOST_MESSAGE_LINES = 12


def few(items: list[str], most: int = MOST) -> list[str]:
    return items if len(items) <= most + 1 else [*items[:most], f"and {len(items) - most:,} more"]


def indented(texts: list[str]) -> list[str]:
    return [f"  {text}" for text in texts]


def grouped(texts: dict[int, str]) -> list[str]:
    """A line for each text, with the ranks that share it. The largest camp is first."""
    camps = defaultdict(list)
    for rank, text in texts.items():
        camps[text].append(rank)
    ordered = sorted(camps.items(), key=lambda camp: (-len(camp[1]), min(camp[1])))
    return indented(few([f"{ranks_text(ranks)}: {text}" for text, ranks in ordered]))


def quoted(message: str) -> list[str]:
    return indented(few([shortened(line, 600) for line in message.split("\n")], MOST_MESSAGE_LINES))
