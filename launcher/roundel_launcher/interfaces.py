"""This host's network addresses, and which of them ROUNDEL_IFACE allows."""

import contextlib
import ctypes
import fnmatch
import ipaddress
import socket
from dataclasses import dataclass
from pathlib import Path

LOOPBACK = "127.0.0.1"
IFF_UP = 1
# Where a sockaddr of each family holds its address.
ADDRESS_BYTES: dict[int, slice] = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}


@dataclass(frozen=True)
class Address:
    interface: str
    ip: str
    prefix: int
    megabits: int = 0

    @property
    def subnet(self) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
        return ipaddress.ip_network((self.ip, self.prefix), strict=False)

    def __str__(self) -> str:
        return f"{self.interface} {self.ip}"


class _Ifaddrs(ctypes.Structure):
    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
        ("netmask", ctypes.c_void_p),
    )


def own_addresses() -> list[Address]:
    """Those of interfaces that are up, less the IPv6 ones that mean nothing without a link."""
    libc = ctypes.CDLL(None)
    first = ctypes.c_void_p()
    libc.getifaddrs(ctypes.byref(first))
    addresses, at = [], first.value
    while at:
        entry = _Ifaddrs.from_address(at)
        at = entry.next
        family = entry.address and ctypes.c_ushort.from_address(entry.address).value
        if entry.flags & IFF_UP and (span := ADDRESS_BYTES.get(family)):
            ip = ipaddress.ip_address(ctypes.string_at(entry.address, span.stop)[span])
            mask = int.from_bytes(ctypes.string_at(entry.netmask, span.stop)[span], "big")
            if ip.version == 4 or not ip.is_link_local:
                name = entry.name.decode(errors="replace")
                addresses.append(Address(name, str(ip), mask.bit_count(), _megabits(name)))
    libc.freeifaddrs(first)
    return addresses


def preference(address: Address, wish: str) -> int | None:
    """The address's place in a value of ROUNDEL_IFACE, or None if that rules it out."""
    patterns = wish.replace(",", " ").replace("^", " ").split()
    places = [at for at, pattern in enumerate(patterns) if _matches(address, pattern)]
    if not patterns or wish.lstrip().startswith("^"):
        return None if places else 0
    return min(places, default=None)


def _matches(address: Address, pattern: str) -> bool:
    try:
        return ipaddress.ip_address(address.ip) in ipaddress.ip_network(pattern, strict=False)
    except ValueError:
        return fnmatch.fnmatchcase(address.interface, pattern)


def _megabits(interface: str) -> int:
    with contextlib.suppress(OSError):  # Many virtual devices have no speed.
        return max(0, int(Path("/sys/class/net", interface, "speed").read_text()))
    return 0
