"""Files and names as people type them."""

import difflib
from collections.abc import Iterable

from roundel_launcher.common.errors import LaunchError

LARGEST_FILE = 1 << 20


def read_text(path: str, what: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise LaunchError(f"cannot read the {what} {path}: {error.strerror}") from None
    if len(text) > LARGEST_FILE:
        raise LaunchError(f"the {what} {path} is longer than {LARGEST_FILE >> 20} MiB")
    return text


def suggestion(typed: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name. Empty if none is near."""
    nearest = difflib.get_close_matches(typed[:80], list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""
