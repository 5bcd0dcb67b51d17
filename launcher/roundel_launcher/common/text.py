"""Reads the files that users write, and words the messages that they read."""

import contextlib
import difflib
import sys
from collections.abc import Iterable

from roundel_launcher.common.errors import LaunchError

MAX_FILE_BYTES = 1 << 20


def read_text(path: str, what: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise LaunchError(f"cannot read the {what} {path}: {error.strerror}") from None
    if len(text) > MAX_FILE_BYTES:
        raise LaunchError(f"the {what} {path} is longer than {MAX_FILE_BYTES >> 20} MiB")
    return text


def log(text: str) -> None:
    """Print one of the launcher's own messages. It may quote other hosts."""
    with contextlib.suppress(OSError):
        lines = "\n".join(map(printable, text.split("\n")))
        print(f"roundel: {lines}", file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """Escape whatever would move a terminal's cursor, or reverse the text's direction."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def suggestion(typed: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name. Empty if no known name is similar."""
    nearest = difflib.get_close_matches(typed[:80], list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""
