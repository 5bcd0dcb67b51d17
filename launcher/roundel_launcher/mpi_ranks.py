"""Ties the ranks that MPI starts to their host's supervisor, through named pipes.

mpirun splices ranks' unfinished lines into each other, turns signals into others, kills all ranks
soon after one has ended, and does not always end them when it is killed itself. So output, input,
signals and exit statuses all go round it, and it learns of a rank's end only when the job is ready.
"""

import contextlib
import fnmatch
import os
import shlex
import signal
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from roundel_launcher.job import Share
from roundel_launcher.output import STREAMS
from roundel_launcher.ranks import Rank

# A shell stays around each rank. It tells the rank's pid and status, and leaves at SIGVTALRM. Its
# watcher kills their process group once the supervisor's end of the lifeline closes.
_SCRIPT = """
for word do shift; set -- "$@" "${word#+}"; done
eval "$ROUNDEL_RANK_SETUP"; unset ROUNDEL_RANK_SETUP
roundel_pipe=$roundel_folder/$roundel_rank
. "$roundel_pipe.variables"
trap '' HUP INT QUIT TERM USR1 USR2
{ (read -r _ <&9; kill -KILL 0) </dev/null >/dev/null 2>&1 & } 9<"$roundel_pipe.lifeline"
trap : HUP INT QUIT TERM USR1 USR2
trap leave VTALRM
trap 'echo woken >&2' CONT
exec 2>"$roundel_pipe.status"
(
  read -r roundel_pid roundel_rest </proc/self/stat
  echo "started $roundel_pid $$ $!" >&2
  if [ "$roundel_rank" = 0 ]; then exec <"$roundel_input"; else exec </dev/null; fi
  exec >"$roundel_pipe.stdout" 2>"$roundel_pipe.stderr"
  command -p rm "$roundel_pipe".*
  command -p rmdir "$roundel_folder" 2>/dev/null
  exec "$@"
)
echo "exited $?" >&2
until wait; do :; done
"""
OPEN_MPI_SCRIPT = f"roundel_rank=$OMPI_COMM_WORLD_RANK; leave() {{ exit 0; }} {_SCRIPT}"
# Hydra waits until nothing holds a rank's socket, so the rest of the group has to go too.
HYDRA_SCRIPT = (
    f"roundel_rank=$PMI_RANK; leave() {{ trap '' VTALRM; kill -VTALRM 0; exit 0; }} {_SCRIPT}"
)


def rank_command(script: str, command: list[str]) -> list[str]:
    """mpirun takes words such as ":" for its own, so each wears a "+"."""
    return ["/bin/sh", "-c", script, "roundel", *("+" + word for word in command)]


class StatusPipe:
    """What the shell around one rank says."""

    def __init__(self, pipe: int, number: int) -> None:
        os.set_blocking(pipe, False)
        self.rank: Rank | None = None
        self._pipe = pipe
        self._number = number
        self._unfinished = b""
        self._has_named_a_signal = False
        self._was_woken = False

    def fileno(self) -> int:
        return self._pipe

    def read(self) -> None:
        """Bring `rank` up to date."""
        with contextlib.suppress(BlockingIOError):
            *lines, self._unfinished = (self._unfinished + os.read(self._pipe, 4096)).split(b"\n")
            for line in lines:
                self._take(line.decode(errors="replace").split())

    def _take(self, words: list[str]) -> None:
        match words:
            case ["started", pid, shell, watcher]:
                self.rank = Rank(self._number, int(pid), int(shell), (int(shell), int(watcher)))
            case ["exited", status] if self.rank:
                is_signal = self._has_named_a_signal and int(status) > 128
                self.rank.exit_code = 128 - int(status) if is_signal else int(status)
                # Open MPI ends a job with SIGCONT and then SIGTERM, for each rank's whole group.
                self.rank.is_swept = self._was_woken and self.rank.exit_code == -signal.SIGTERM
            case ["woken"]:
                self._was_woken = True
            case _:
                # Only a remark such as "Killed" tells SIGKILL from exit(137).
                self._has_named_a_signal = True


@dataclass(frozen=True)
class Pipes:
    # Through these the ranks' script finds the pipes.
    variables: dict[str, str]
    output: dict[tuple[int, str], int]
    statuses: list[StatusPipe]


@contextlib.contextmanager
def piped(share: Share) -> Iterator[Pipes]:
    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="roundel-"))
        output: dict[tuple[int, str], int] = {}
        statuses = []
        # mpirun gives every rank its own directory and Open MPI variables, not those of this host.
        names = fnmatch.filter(share.environment, "OMPI_MCA_???_tcp_if_include")
        of_host = {name: share.environment[name] for name in ("ROUNDEL_LAUNCHER", *names)}
        for rank in share.ranks:
            _write_exports(f"{folder}/{rank}.variables", of_host | share.seat_of(rank))
            cleanup.callback(os.close, _new_pipe(f"{folder}/{rank}.lifeline"))
            cleanup.callback(os.close, status := _new_pipe(f"{folder}/{rank}.status"))
            statuses.append(StatusPipe(status, rank))
            output |= {(rank, name): _new_pipe(f"{folder}/{rank}.{name}") for name in STREAMS}
        source = _input_of_rank_0(folder) if 0 in share.ranks else os.devnull
        setup = [f"roundel_folder={shlex.quote(folder)} roundel_input={shlex.quote(source)}"]
        setup.append(f"cd {shlex.quote(share.environment['PWD'])} || exit")
        yield Pipes({"ROUNDEL_RANK_SETUP": "\n".join(setup)}, output, statuses)


def _write_exports(path: str, variables: dict[str, str]) -> None:
    words = (shlex.quote(f"{name}={value}") for name, value in variables.items())
    Path(path).write_bytes(os.fsencode(f"export {' '.join(words)}\n"))


def _new_pipe(path: str) -> int:
    os.mkfifo(path, 0o600)
    # Open both ways, or it would seem closed until the rank has started.
    return os.open(path, os.O_RDWR)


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
