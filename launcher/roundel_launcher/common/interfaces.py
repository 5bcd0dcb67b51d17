"""This host's network addresses, and which of them ROUNDEL_IFACE allows."""

import ipaddress
import os
from dataclasses import dataclass

from roundel import _core

LOOPBACK = "127.0.0.1"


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


def own_addresses() -> list[Address]:
    """Those of interfaces that are up, except link-local IPv6 addresses."""
    return [Address(one.name, one.address, one.prefix, one.megabits) for one in _core.interfaces()]


def iface() -> str:
    return os.environ.get("ROUNDEL_IFACE", "")


def preference(address: Address, allowed: str) -> int | None:
    """The address's position in `allowed`, a value of ROUNDEL_IFACE. None if it is ruled out."""
    place = _core.interface_preference(address.interface, address.ip, allowed.strip())
    return place if place >= 0 else None
