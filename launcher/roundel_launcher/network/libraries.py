"""Points MPI, NCCL and Gloo at a job's network, unless the user or the site has done so."""

import os
from collections.abc import Collection
from pathlib import Path

from roundel import _core
from roundel_launcher.agent.network_config import OPEN_MPI_LAYERS
from roundel_launcher.common.interfaces import Address


def across_hosts(address: Address, configured: Collection[str]) -> dict[str, str]:
    """For the host with that address. The variables in `configured` are left alone."""
    # Open MPI takes subnets of IPv4 only. Without "=", NCCL takes the name for a prefix.
    ipv4 = address.subnet.version == 4
    for_open_mpi = str(address.subnet) if ipv4 else address.interface
    variables = {
        "NCCL_SOCKET_IFNAME": f"={address.interface}",
        "NCCL_SOCKET_FAMILY": "AF_INET" if ipv4 else "AF_INET6",
        "FI_TCP_IFACE": address.interface,
        "FI_SOCKETS_IFACE": address.interface,
        **{name: for_open_mpi for names in OPEN_MPI_LAYERS.values() for name in names},
    }
    return _without(variables, configured)


def on_one_host(has_mpi: bool, configured: Collection[str]) -> dict[str, str]:
    """Keeps the libraries in the ranks from listening where other hosts can reach them."""
    variables = {"NCCL_SOCKET_IFNAME": "=lo", "GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"}
    if has_mpi:
        variables |= {
            # Its TCP layer listens on all addresses, whichever it is told to use.
            "OMPI_MCA_btl": "^tcp,ofi,openib,uct,usnic",
            "UCX_TLS": "^tcp",
            "FI_TCP_IFACE": "lo",
            "FI_SOCKETS_IFACE": "lo",
        }
    return _without(variables, configured)


def for_mpirun_on_one_host() -> dict[str, str]:
    """No setting limits where mpirun listens, so `loopback.cc` does."""
    library = Path(_core.__file__).parent / "lib/libroundel_loopback.so"
    ours = {"LD_PRELOAD": str(library)}
    if " " in str(library):  # LD_PRELOAD has no way to quote it.
        ours = {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)}
    return {name: ":".join(filter(None, [os.environ.get(name), ours[name]])) for name in ours}


def _without(variables: dict[str, str], configured: Collection[str]) -> dict[str, str]:
    taken = {*os.environ, *configured}
    return {name: value for name, value in variables.items() if name not in taken}
