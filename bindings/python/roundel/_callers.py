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
# The threads of these modules never run a program's own calls.
_BYSTANDERS = (
    "multiprocessing.queues",
    "tqdm._monitor",
    "torch.utils.data._utils.pin_memory",
    "tensorboard.summary.writer.event_file_writer",
    "tensorboardX.event_file_writer",
)


def describe() -> tuple[str, int]:
    """The calling thread's place in the program, and how many threads could call Roundel."""
    threads = set(sys._current_frames()) - {
        thread.ident
        for thread in threading.enumerate()
        if _is_bystander(thread) and thread is not threading.current_thread()
    }
    # An alarm's handler is as good as another thread.
    has_alarm = signal.getitimer(signal.ITIMER_REAL)[0] > 0
    return locate(traceback.walk_stack(sys._getframe())), len(threads) + has_alarm


def locate(innermost_first: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost line that is the program's own, such as "train.py:42"."""
    for frame, line in innermost_first:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            return printable(f"{os.path.normpath(frame.f_code.co_filename)}:{line}")
    return ""


def printable(text: str) -> str:
    """Without the lone surrogates that stand for a file name's odd bytes."""
    return text.encode(errors="backslashreplace").decode()


def _is_bystander(thread: threading.Thread) -> bool:
    code = getattr(thread, "_target", None) or type(thread)
    if thread is threading.main_thread():
        return not thread.is_alive()
    return thread.name.startswith("roundel-") or getattr(code, "__module__", "") in _BYSTANDERS
