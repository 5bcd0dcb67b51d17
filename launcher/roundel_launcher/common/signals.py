"""The signals that concern a job, and how they are caught or blocked."""

import contextlib
import signal
from collections.abc import Callable, Iterable, Iterator

# What a scheduler sends before it takes the machine away.
PREEMPTION = frozenset({signal.SIGTERM, signal.SIGUSR1})
TERMINATION = PREEMPTION | {signal.SIGINT, signal.SIGQUIT, signal.SIGHUP}
JOB_CONTROL = frozenset({signal.SIGTSTP, signal.SIGCONT})


@contextlib.contextmanager
def caught(numbers: Iterable[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` for these signals, in place of their usual effect.

    It must take no lock, since a second signal can interrupt it and call it again.
    """
    with contextlib.ExitStack() as cleanup:
        for number in numbers:
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                continue  # nohup
            earlier = signal.signal(number, lambda received, _: handler(received))
            cleanup.callback(signal.signal, number, earlier)
        yield


@contextlib.contextmanager
def blocked(numbers: Iterable[int] = PREEMPTION) -> Iterator[None]:
    """Programs started meanwhile inherit the mask, and so survive a signal to every process."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def describe_exit(code: int) -> str:
    """`code` is negative for a signal."""
    if code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with status {code}"


def shell_status(code: int) -> int:
    return code if code >= 0 else 128 - code
