"""Reads -H and host files, and places the ranks."""

import contextlib
import dataclasses
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass

from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.text import counted, read_text

# Neither can start with "-", so ssh never takes one for an option.
NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)
USER = re.compile(r"\w[\w.@-]{0,252}", re.ASCII)
KEYS = {
    "slots": "slots",
    "cpu": "slots",
    "count": "slots",
    "max_slots": "max_slots",
    "port": "port",
}


@dataclass(frozen=True)
class Host:
    name: str
    user: str | None = None
    port: int | None = None

    def __str__(self) -> str:
        return f"{self.user}@{self.name}" if self.user else self.name


Slots = dict[Host, int]


def parse_list(text: str) -> Slots:
    """Read the value of -H."""
    try:
        entries = re.split(r"[,\s]+", re.sub(r"\s+:\s*(?=\d)|(?<=[^:]):\s+(?=\d)", ":", text))
        return _added_up([_parse_entry(entry) for entry in entries if entry], "-H")
    except ValueError as error:
        raise LaunchError(f"-H: {error}; write it like a:4,b:4") from None


def read_file(path: str) -> Slots:
    return _added_up(parse_lines(read_text(path, "host file"), path), path)


def parse_lines(text: str, source: str, default_slots: int = 1) -> list[tuple[Host, int]]:
    entries = []
    for number, line in enumerate(text.split("\n"), 1):
        if entry := line.partition("#")[0].strip():
            try:
                entries.append(_parse_entry(entry, default_slots))
            except ValueError as error:
                hint = "a line is `host slots=4` or `host:4`, in UTF-8"
                raise LaunchError(f"{source}, line {number}: {error}; {hint}") from None
    return entries


def place(size: int, slots: Slots) -> dict[Host, list[int]]:
    """Fill the hosts in order. Those that get no rank are left out."""
    if (total := sum(slots.values())) < size:
        shown = [f"{host} has {count}" for host, count in slots.items()]
        raise LaunchError(
            f"-np is {size}, but the hosts have only {counted(total, 'slot')} "
            f"({', '.join(shown[:8])}{', ...' * (len(shown) > 8)}); "
            "give each its number, as in a:4 or [fd00::1]:4"
        )
    ranks, first = {}, 0
    for host, count in slots.items():
        if count and first < size:
            ranks[host] = list(range(first, min(first + count, size)))
            first += count
    return ranks


def _added_up(entries: Iterable[tuple[Host, int]], source: str) -> Slots:
    slots: Slots = {}
    for host, count in entries:
        slots[host] = slots.get(host, 0) + count
    if not slots:
        raise LaunchError(f"{source} names no host")
    return slots


def _parse_entry(entry: str, default_slots: int = 1) -> tuple[Host, int]:
    entry = re.sub(r" ?= ?", "=", " ".join(entry.split()))
    first, *rest = re.sub(r"^([^: ]+|\S+\]) ?: ?(?=\d+( |$))", r"\1:", entry).split()
    host, count = _parse_host(first)
    values = {} if count is None else {"slots": _number("the number of slots", count)}
    for word in rest:
        written, equals, value = word.partition("=")
        key = KEYS.get(written.lower().replace("-", "_"))
        if key is None or not equals:
            raise ValueError(f"{word[:40]!r} is none of slots=, max_slots= and port=")
        if key in values:
            raise ValueError(f"{key} is given twice")
        values[key] = _number(key, value)
    slots = values.get("slots", values.get("max_slots", default_slots))
    if slots > (values.get("max_slots") or slots):
        raise ValueError(f"slots={slots} is more than max_slots={values['max_slots']}")
    return dataclasses.replace(host, port=values.get("port")), slots


def _parse_host(word: str) -> tuple[Host, str | None]:
    """Split `[user@]host[:slots]`. An IPv6 address needs brackets to be followed by slots."""
    user, at, name = word.rpartition("@")
    if at and not USER.fullmatch(user):
        raise ValueError(f"{user[:40]!r} is not a user name")
    count = None
    if match := re.fullmatch(r"\[(.*)\](?::(.*))?", name) or re.fullmatch("([^:]*):([^:]*)", name):
        name, count = match.groups()
    with contextlib.suppress(ValueError):
        address = ipaddress.IPv6Address(name)
        if NAME.fullmatch(address.scope_id or "none"):
            return Host(str(address), user or None), count
    if not NAME.fullmatch(name):
        raise ValueError(f"{name[:40]!r} is neither a host name nor an address")
    return Host(name, user or None), count


def _number(what: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or int(text) > 65535:
        raise ValueError(f"{what} is {text[:40]!r}, but it must be a whole number up to 65535")
    return int(text)
