"""The ways to start an agent on a host. See docs/developers/adding-a-launcher-backend.md."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from roundel_launcher.backends import local, ssh
from roundel_launcher.backends.base import Backend
from roundel_launcher.common.hosts import Host

# A host gets the first backend that accepts it. ssh accepts every host, so it stays last.
BACKENDS = [
    Backend("local", local.accepts, local.start),
    Backend("ssh", ssh.accepts, ssh.start),
]


def backend_for(host: Host) -> Backend:
    return next(backend for backend in BACKENDS if backend.accepts(host))


def resolve(hosts: Collection[Host]) -> list[Backend]:
    """`backend_for` for all hosts in parallel, since the first look-up of a name may be slow."""
    with ThreadPoolExecutor(32) as threads:
        return list(threads.map(backend_for, hosts))
