"""Finds the network settings of MPI and NCCL that the user or the site has made on this host."""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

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
INFO_TIMEOUT = 20.0


def configured_variables(mpirun: str | None = None) -> list[str]:
    """The variables that the launcher must not set, because they would override those settings.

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


def _nccl_files() -> str:
    """NCCL's configuration files, which a variable would override."""
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    texts = []
    for path in (own, "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            texts.append(Path(path).read_text(errors="replace"))
    return "\n".join(texts)


def _parameters_set_for(mpirun: str) -> list[str]:
    """Only Open MPI knows which files it reads. In release 5, PRRTE has the daemons' own."""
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
                timeout=INFO_TIMEOUT,
            ).stdout
    return ""
