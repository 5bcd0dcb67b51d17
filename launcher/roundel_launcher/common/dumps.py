"""Brings the dumps of a job's flight recorders together, in one folder on the launcher's host."""

import contextlib
import os
import re
import stat
import threading
from pathlib import Path

NAME = re.compile(r"\w[\w.-]{0,200}\.rank-\d{1,9}\.json", re.ASCII)


def folder() -> Path:
    """Where this host's ranks dump, which must match `runtime/diagnostics/dump.cc`."""
    default = Path(os.environ.get("TMPDIR") or "/tmp", f"roundel-{os.environ['ROUNDEL_JOB']}")
    return Path(os.environ.get("ROUNDEL_DUMP_DIR") or default).absolute()


def on_this_host() -> list[Path]:
    """This job's dumps. A folder that the user has named may hold other jobs' too."""
    start = os.environ["ROUNDEL_JOB"] if _is_named() else ""
    with contextlib.suppress(OSError):
        _check_owner()
        names = filter(NAME.fullmatch, os.listdir(folder()))
        return sorted(folder() / name for name in names if name.startswith(start))
    return []


def store(name: str, mtime_ns: int, data: bytes) -> None:
    """Write another host's dump, unless a shared file system has it here already."""
    if not NAME.fullmatch(name):
        return
    folder().mkdir(0o777 if _is_named() else 0o700, parents=True, exist_ok=True)
    _check_owner()
    if not (path := folder() / name).exists() or path.stat().st_mtime_ns < mtime_ns:
        (temporary := path.with_suffix(f".{threading.get_native_id()}")).write_bytes(data)
        os.utime(temporary, ns=(mtime_ns, mtime_ns))
        temporary.replace(path)


def _is_named() -> bool:
    return bool(os.environ.get("ROUNDEL_DUMP_DIR"))


def _check_owner() -> None:
    """Anyone can make a folder or a link of that name in the temporary directory."""
    if not _is_named():
        found = folder().lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise PermissionError(f"{folder()} is not this user's folder; set ROUNDEL_DUMP_DIR")
