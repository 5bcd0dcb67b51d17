"""Bits of wording that several commands share."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """Spell out whatever would move a terminal's cursor, or turn the text around."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
