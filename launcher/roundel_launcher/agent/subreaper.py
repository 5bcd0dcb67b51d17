"""The parent of one command. It kills all descendants once the agent disconnects or dies.

As a subreaper it inherits their orphans, so neither a new session nor a double fork escapes it.
`processes.Child` runs this file with all signals blocked, and with a socket on which it sends a
`Request`. The answer is two lines: the command's pid or -errno, and later its exit code.

Every rank waits for this file to start, so it imports little, and nothing outside Python's library.
"""

import contextlib
import ctypes
import fcntl
import marshal
import os
import signal
import sys

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
# The arguments, NAME=value entries, blocked signals, CPUs, descriptors (keyed by the numbers that
# the command expects), and folders that exist for as long as the command runs.
Request = tuple[list[bytes], list[bytes], list[int], list[int], dict[int, int], list[str]]

libc = ctypes.CDLL(None, use_errno=True)


def main(connection: int) -> None:
    os.set_inheritable(connection, False)
    libc.prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        with open(connection, "rb", closefd=False) as incoming:
            request: Request = marshal.load(incoming)
    except (EOFError, OSError):
        return
    with contextlib.ExitStack() as cleanup:
        try:
            for folder in request[-1]:
                os.mkdir(folder, 0o700)
                cleanup.callback(_remove, folder)
            cleanup.callback(_kill_descendants)
            command = _start(request)
        except OSError as error:
            _report(connection, -(error.errno or 1))
            return
        _report(connection, command)
        # The reader of a pipe learns of the command's end only if nobody else holds it.
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2, *request[4].values()):
            os.dup2(nothing, descriptor)
        _watch(connection, command)


def _start(request: Request) -> int:
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            writer = fcntl.fcntl(writer, fcntl.F_DUPFD_CLOEXEC, max([2, *request[4]]) + 1)
            _execute(request)
        except OSError as error:
            os.write(writer, bytes([error.errno or 1]))
        finally:
            os._exit(126)
    os.close(writer)
    if failure := os.read(reader, 1):
        raise OSError(failure[0], "")
    return pid


def _execute(request: Request) -> None:
    arguments, environment, blocked, cpus, descriptors, _ = request
    os.setsid()
    libc.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if cpus:
        os.sched_setaffinity(0, cpus)
    for wanted, given in descriptors.items():
        if wanted != given:
            os.dup2(given, wanted)
            os.close(given)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    # execvpe searches this process's path. Unlike os.execvpe, it accepts nameless variables.
    for entry in environment:
        if entry.startswith(b"PATH="):
            os.putenv(b"PATH", entry.removeprefix(b"PATH="))
    lists = [(ctypes.c_char_p * (len(words) + 1))(*words) for words in (arguments, environment)]
    libc.execvpe(arguments[0], *lists)
    raise OSError(ctypes.get_errno(), "")


def _watch(connection: int, command: int) -> None:
    """Return once the agent has closed its end of the socket, which raises SIGIO."""
    agent = os.getppid()
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    preemption = {signal.SIGTERM, signal.SIGUSR1}
    awaited = {signal.SIGCHLD, signal.SIGIO, signal.SIGINT, signal.SIGHUP, *preemption}
    while _is_open(connection):
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == command:
                    _report(connection, os.waitstatus_to_exitcode(ended[1]))
                    command = -1
        got = signal.sigwaitinfo(awaited)
        # Pass on preemption, and what the command sends its parent. Ctrl-C would count twice.
        is_passed_on = got.si_signo in preemption or got.si_pid == command
        if is_passed_on and got.si_signo != signal.SIGCHLD and os.getppid() == agent:
            with contextlib.suppress(ProcessLookupError):
                os.kill(agent, got.si_signo)


def _is_open(connection: int) -> bool:
    try:
        return bool(os.read(connection, 1))
    except OSError as error:
        return isinstance(error, BlockingIOError)


def _report(connection: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.write(connection, b"%d\n" % number)


def _kill_descendants() -> None:
    """Kills only its own children, and then their orphans, so a reused pid is never hit."""
    with contextlib.suppress(ChildProcessError):
        while True:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            if not [pid for pid in _children() if libc.kill(pid, signal.SIGKILL) == 0]:
                return  # What is left is another user's, as under sudo.
            signal.sigtimedwait({signal.SIGCHLD}, 0.1)


def _children() -> list[int]:
    children = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(name))
    return children


def _remove(folder: str) -> None:
    import shutil

    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
