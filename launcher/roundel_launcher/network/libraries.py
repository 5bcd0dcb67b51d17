"""Points MPI, NCCL and Gloo at a job's network, unless the user or the site has done so."""

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path

from roundel_launcher.commands.info import prefix
from roundel_launcher.common.interfaces import Address

NCCL_VARIABLES = ("NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY")
# For each layer of Open MPI, its parameters and the variables that would set them. With both an
# include and an exclude list, from whatever source, the layer turns itself off.
OPEN_MPI_LAYERS = {
    "btl_tcp_if_(?:in|ex)clude": ["OMPI_MCA_btl_tcp_if_include"],
    "(?:oob_tcp|prte)_if_(?:in|ex)clude": [
        "OMPI_MCA_oob_tcp_if_include",
        "PRTE_MCA_prte_if_include",
    ],
}
SECONDS_TO_ANSWER = 20.0


def across_hosts(address: Address, configured: Collection[str] | None = None) -> dict[str, str]:
    """For the host with that address. `configured` is what `configured_here` has found there."""
    # Open MPI takes subnets of IPv4 only. NCCL takes a bare name for a prefix.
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


def on_one_host(has_mpi: bool, configured: Collection[str] | None = None) -> dict[str, str]:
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
    library = prefix() / "lib/libroundel_loopback.so"
    ours = {"LD_PRELOAD": str(library)}
    if " " in str(library):  # LD_PRELOAD has no way to quote it.
        ours = {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)}
    return {name: ":".join(filter(None, [os.environ.get(name), ours[name]])) for name in ours}


def configured_here(mpirun: str | None = None) -> list[str]:
    """The variables of ours that would clash with a choice that this host has already.

    `mpirun` is Open MPI's, if the job uses that.
    """
    nccl = {*os.environ, *re.findall(r"(?m)^(\w+)=", _nccl_files())}
    found = {*(NCCL_VARIABLES if NCCL_VARIABLES[0] in nccl else nccl & {*NCCL_VARIABLES})}
    parameters = [name[9:] for name in os.environ if name.startswith(("OMPI_MCA_", "PRTE_MCA_"))]
    parameters += _parameters_set_for(mpirun) if mpirun else []
    for pattern, variables in OPEN_MPI_LAYERS.items():
        if any(re.fullmatch(pattern, name) for name in parameters):
            found.update(variables)
    return sorted(found)


def _without(variables: dict[str, str], configured: Collection[str] | None) -> dict[str, str]:
    taken = {*os.environ, *(configured_here() if configured is None else configured)}
    return {name: value for name, value in variables.items() if name not in taken}


def _nccl_files() -> str:
    """NCCL lets the environment beat these."""
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    texts = []
    for path in (own, "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            texts.append(Path(path).read_text(errors="replace"))
    return "\n".join(texts)


def _parameters_set_for(mpirun: str) -> list[str]:
    """Only Open MPI knows which files it reads. Release 5 leaves the daemons' to PRRTE."""
    folder = os.path.dirname(os.path.realpath(shutil.which(mpirun) or mpirun))
    layers = ["--param", "btl", "tcp", "--param", "oob", "tcp"]
    ompi = _output_of(folder, "ompi_info", "--parsable", "--level", "9", *layers)
    prte = " ".join(_output_of(folder, "prte_info", "--all").split())
    return [
        *re.findall(r":param:(\w+):source:(?!default)", ompi),
        *re.findall(r'"(\w+)" \(current value: "[^"]*", data source: (?!default)', prte),
    ]


def _output_of(folder: str, program: str, *arguments: str) -> str:
    if path := shutil.which(program, path=folder) or shutil.which(program):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            return subprocess.run(
                [path, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=SECONDS_TO_ANSWER,
            ).stdout
    return ""
