"""A launch through Open MPI's mpirun."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import threading

from roundel import _core
from roundel_launcher.job import Job
from roundel_launcher.output import STREAMS
from roundel_launcher.supervisor import Supervisor

# By default mpirun would pin each of two ranks, with all its threads, to a single core.
OPTIONS = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--stdin", "none"]
# It refuses to start where there is no ssh, though it needs none for one host.
OPTIONS += ["--mca", "plm_rsh_agent", "/bin/false"]

# What mpirun starts. mpirun splices ranks' unfinished lines into each other, so output goes round
# it, through named pipes. It also takes words such as ":" for its own, so each wears a "+".
# mpirun does not always end its ranks when the launcher is killed, so each has a watcher, which
# ends its process group once the launcher's end of a pipe closes.
RANK_SCRIPT = """
for word do shift; set -- "$@" "${word#+}"; done
exec >"$1/$OMPI_COMM_WORLD_RANK.stdout" 2>"$1/$OMPI_COMM_WORLD_RANK.stderr"
if [ "$OMPI_COMM_WORLD_RANK" = 0 ]; then exec <"$2"; fi
( (read -r nothing <&9; kill -KILL 0) & ) 9<"$1/$OMPI_COMM_WORLD_RANK.alive" >/dev/null 2>&1
command -p rm "$1/$OMPI_COMM_WORLD_RANK".*
command -p rmdir "$1" 2>/dev/null
shift 2
exec "$@"
"""


def is_usable() -> bool:
    """Whether both Roundel's MPI module and the mpirun on the path are Open MPI's."""
    if shutil.which("mpirun") is None:
        return False
    if not any(
        b.name == "mpi" and b.available and "Open MPI" in b.detail for b in _core.backends()
    ):
        return False
    version = subprocess.run(["mpirun", "--version"], stdin=subprocess.DEVNULL, capture_output=True)
    return b"open-mpi.org" in version.stdout or b"Open MPI" in version.stdout


def launch(job: Job) -> int:
    supervisor = Supervisor()
    with tempfile.TemporaryDirectory(prefix="roundel-") as folder:
        for rank in range(job.ranks):
            os.mkfifo(path := f"{folder}/{rank}.alive", 0o600)
            os.open(path, os.O_RDWR)  # Until this process ends.
            for stream in STREAMS:
                os.mkfifo(path := f"{folder}/{rank}.{stream}", 0o600)
                # Open for writing too, or it would seem closed until the rank has started.
                supervisor.relay.add(os.open(path, os.O_RDWR), stream, rank)
        words = ["+" + word for word in (folder, _input_of_rank_0(folder), *job.command)]
        rank_command = ["/bin/sh", "-c", RANK_SCRIPT, "roundel", *words]
        places = ["--host", f"localhost:{job.ranks}", "-np", str(job.ranks)]
        command = ["mpirun", *OPTIONS, *places, *rank_command]
        supervisor.start(command, job.environment, None)
        return supervisor.wait()


def _input_of_rank_0(folder: str) -> str:
    """The terminal itself, or else a named pipe into which standard input is copied."""
    if os.isatty(0):
        with contextlib.suppress(OSError):
            os.close(os.open(os.ttyname(0), os.O_RDONLY | os.O_NOCTTY))
            return os.ttyname(0)
        return os.devnull  # Reading it here would stop a job that runs in the background.
    os.mkfifo(path := f"{folder}/0.stdin", 0o600)
    threading.Thread(target=_copy_input, args=[path], daemon=True).start()
    return path


def _copy_input(path: str) -> None:
    with contextlib.suppress(OSError), open(path, "wb") as pipe:
        while data := os.read(0, 1 << 16):
            pipe.write(data)
            pipe.flush()
