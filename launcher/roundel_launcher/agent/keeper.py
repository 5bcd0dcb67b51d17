"""The parent of one command, which kills all its descendants once the launcher lets go or dies.

It is a subreaper, so neither a new session nor a double fork takes a process out of its reach.
`processes.Child` runs this file with all signals blocked, and with a socket on which it sends a
`Request`. The keeper answers with two lines: the command's pid or -errno, and its exit code.

Every rank waits for a keeper to start, so this file imports little, and nothing of Roundel's.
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
# The arguments, NAME=value entries, blocked signals, CPUs, and descriptors by the numbers that the
# command expects. Last, folders that are to exist for as long as it runs.
Request = tuple[list[bytes], list[bytes], list[int], list[int], dict[int, int], list[str]]

libc = ctypes.CDLL(None, use_errno=True)


def main(line: int) -> None:
    os.set_inheritable(line, False)
    libc.prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        with open(line, "rb", closefd=False) as incoming:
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
            _say(line, -(error.errno or 1))
            return
        _say(line, command)
        # The reader of a pipe learns of the command's end only if nobody else holds it.
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2, *request[4].values()):
            os.dup2(nothing, descriptor)
        _watch(line, command)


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
    # execvpe searches this process's path. Unlike Python's, it takes any entry of an environment.
    for entry in environment:
        if entry.startswith(b"PATH="):
            os.putenv(b"PATH", entry.removeprefix(b"PATH="))
    lists = [(ctypes.c_char_p * (len(words) + 1))(*words) for words in (arguments, environment)]
    libc.execvpe(arguments[0], *lists)
    raise OSError(ctypes.get_errno(), "")


def _watch(line: int, command: int) -> None:
    """Return once the launcher's end of the line has closed, which raises SIGIO."""
    launcher = os.getppid()
    fcntl.fcntl(line, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(line, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    preemption = {signal.SIGTERM, signal.SIGUSR1}
    awaited = {signal.SIGCHLD, signal.SIGIO, signal.SIGINT, signal.SIGHUP, *preemption}
    while _is_open(line):
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == command:
                    _say(line, os.waitstatus_to_exitcode(ended[1]))
                    command = -1
        got = signal.sigwaitinfo(awaited)
        # Forward preemption, and the rank's own signals. A forwarded Ctrl-C would count twice.
        is_passed_on = got.si_signo in preemption or got.si_pid == command
        if is_passed_on and got.si_signo != signal.SIGCHLD and os.getppid() == launcher:
            with contextlib.suppress(ProcessLookupError):
                os.kill(launcher, got.si_signo)


def _is_open(line: int) -> bool:
    try:
        return bool(os.read(line, 1))
    except OSError as error:
        return isinstance(error, BlockingIOError)


def _say(line: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.write(line, b"%d\n" % number)


def _kill_descendants() -> None:
    """The children of each one that dies become the keeper's, so no stranger's id is ever hit."""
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
