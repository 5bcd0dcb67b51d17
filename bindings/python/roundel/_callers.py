"""Tells the runtime where a blocked thread stands, and whether another could still help it."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType

# A line in these is not the one that the user has to change.
_LIBRARIES = ("roundel", "horovod", "torch", "contextlib")
# Stands among the threads for a pending alarm, whose handler is as good as another thread.
_ALARM = -1


def describe() -> tuple[str, list[int]]:
    """The calling thread's place in the program, and the ids of threads that might call Roundel."""
    threads = [threading.get_native_id()]
    threads += [t.native_id for t in threading.enumerate() if t.native_id and _is_user_thread(t)]
    if signal.getitimer(signal.ITIMER_REAL)[0] > 0:
        threads.append(_ALARM)
    return locate(traceback.walk_stack(sys._getframe())), threads


def locate(innermost_first: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost line that is the program's own, such as "train.py:42"."""
    for frame, line in innermost_first:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            return printable(f"{os.path.normpath(frame.f_code.co_filename)}:{line}")
    return ""


def printable(text: str) -> str:
    """Without the lone surrogates that stand for a file name's odd bytes."""
    return text.encode(errors="backslashreplace").decode()


def _is_user_thread(thread: threading.Thread) -> bool:
    # A thread that C started stays listed when it has left Python, or has even ended.
    is_in_python = thread.ident in sys._current_frames() and thread.is_alive()
    return is_in_python and not thread.name.startswith("roundel-")
