"""Ties the ranks that MPI starts to their host's supervisor, through named pipes.

mpirun splices ranks' unfinished lines into each other, turns signals into others, and does not
always end its ranks when it is killed. So output, input and signals all go round it.
"""

import contextlib
import fnmatch
import functools
import os
import shlex
import tempfile
import threading
from collections.abc import Iterator

from roundel_launcher.job import Share
from roundel_launcher.output import STREAMS
from roundel_launcher.supervisor import Supervisor

# Each rank has a watcher, which passes signals to its process group and kills that once the
# supervisor's end of the pipe closes.
_PROLOGUE = """
for word do shift; set -- "$@" "${word#+}"; done
eval "$ROUNDEL_RANK_SETUP"; unset ROUNDEL_RANK_SETUP
roundel_pipe=$roundel_folder/$roundel_rank
( trap '' HUP INT QUIT TERM
  (while read -r number <&9; do kill -"$number" 0; done; kill -KILL 0) &
) 9<"$roundel_pipe.signals" </dev/null >/dev/null 2>&1
become() {
  if [ "$roundel_rank" = 0 ]; then exec <"$roundel_input"; else exec </dev/null; fi
  exec >"$roundel_pipe.stdout" 2>"$roundel_pipe.stderr"
  command -p rm "$roundel_pipe".*
  command -p rmdir "$roundel_folder" 2>/dev/null
  exec "$@"
}
"""
OPEN_MPI_SCRIPT = f'roundel_rank=$OMPI_COMM_WORLD_RANK {_PROLOGUE} become "$@"'
# Hydra mixes all ranks' statuses into one, so here the shell stays to tell the status. Hydra counts
# a rank as gone once nothing holds its socket, and may then kill the others at once. So they are
# given a moment, before a signal that hardly any program catches ends the rest of the group.
HYDRA_SCRIPT = f"""roundel_rank=$PMI_RANK {_PROLOGUE}
trap : HUP INT QUIT TERM VTALRM
exec 0>"$roundel_pipe.status" 2>/dev/null
if (become "$@"); then :; else echo $? >&0; command -p sleep 2; fi
kill -VTALRM 0
"""


def rank_command(script: str, command: list[str]) -> list[str]:
    """mpirun takes words such as ":" for its own, so each wears a "+"."""
    return ["/bin/sh", "-c", script, "roundel", *("+" + word for word in command)]


@contextlib.contextmanager
def piped(share: Share, supervisor: Supervisor) -> Iterator[dict[str, str]]:
    """Make the pipes, and give the variables through which the ranks' script finds them."""
    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="roundel-"))
        for rank in share.ranks:
            signals = _new_pipe(f"{folder}/{rank}.signals")
            cleanup.callback(os.close, signals)
            supervisor.signal_through(signals)
            for stream in STREAMS:
                supervisor.relay_output(_new_pipe(f"{folder}/{rank}.{stream}"), rank, stream)
            on_status = functools.partial(_take_status, supervisor, rank)
            supervisor.relay.add(_new_pipe(f"{folder}/{rank}.status"), on_status)
        source = _input_of_rank_0(folder) if 0 in share.ranks else os.devnull
        setup = [f"roundel_folder={shlex.quote(folder)} roundel_input={shlex.quote(source)}"]
        # mpirun gives every rank its own directory and Open MPI variables, not those of this host.
        setup.append(f"cd {shlex.quote(share.environment['PWD'])} || exit")
        for name in fnmatch.filter(share.environment, "OMPI_MCA_???_tcp_if_include"):
            setup.append(f"export {shlex.quote(f'{name}={share.environment[name]}')}")
        yield {"ROUNDEL_RANK_SETUP": "\n".join(setup)}


def _new_pipe(path: str) -> int:
    os.mkfifo(path, 0o600)
    # Open both ways, or it would seem closed until the rank has started.
    return os.open(path, os.O_RDWR)


def _take_status(supervisor: Supervisor, rank: int, line: bytes) -> None:
    if line:
        supervisor.fail(int(line), rank)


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
