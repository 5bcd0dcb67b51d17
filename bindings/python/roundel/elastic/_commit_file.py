"""The file with the last commit of a job that stopped early. See docs/reference/formats.md."""

import contextlib
import fcntl
import json
import os
import pickle
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

FORMAT, VERSION = "roundel-commit", 1
_HEADER, _STATE = "commit.json", "state.pickle"
_NAME = re.compile(r"roundel-(\w+)-commit-(\d+)\.zip")


def write(folder: Path, run: str, commits: int, dump: Callable[[IO[bytes]], object]) -> Path:
    """Every surviving rank calls it. Of the ranks that share the folder, only the first writes."""
    path = folder / f"roundel-{run}-commit-{commits}.zip"
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(path.with_name(f"{path.name}.lock")):
        if not path.exists():
            header = {"format": FORMAT, "version": VERSION, "run": run, "commits": commits}
            with _replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_HEADER, json.dumps(header))
                with archive.open(_STATE, "w", force_zip64=True) as member:
                    dump(member)
    remove_older(folder, run, commits)
    return path


def remove_older(folder: Path, run: str, commits: float) -> None:
    """A worker that fails or is disconnected writes a file, even if the job continues."""
    with contextlib.suppress(OSError):
        for path in folder.glob(f"roundel-{run}-commit-*"):
            if (match := _NAME.match(path.name)) and int(match[2]) < commits:
                path.unlink(missing_ok=True)


def find(path: Path) -> tuple[Path, int]:
    """Return the file and its number of commits.

    If `path` is a folder, this is the last commit of the most recent run.
    """
    if path.is_dir():
        matches = {file: m for file in path.iterdir() if (m := _NAME.fullmatch(file.name))}
        if not matches:
            raise ValueError("the folder holds no file named roundel-*-commit-*.zip")
        run = matches[max(matches, key=lambda file: file.stat().st_mtime)][1]
        path = max((int(m[2]), file) for file, m in matches.items() if m[1] == run)[1]
    with _opened(path) as archive:
        header = json.loads(archive.read(_HEADER))
        name, version, commits = header["format"], header["version"], header.get("commits")
    if name != FORMAT:
        raise ValueError("it is not a commit of Roundel's")
    if version != VERSION:
        raise ValueError(f"it has version {version}, but this Roundel reads version {VERSION}")
    return path, int(commits)


def read(path: Path) -> Any:
    with _opened(path) as archive:
        # Verify before unpickling, since a damaged pickle can do anything.
        if (damaged := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f"the checksum of {damaged} is wrong")
        archive.getinfo(_STATE)
    with zipfile.ZipFile(path) as archive, archive.open(_STATE) as member:
        return pickle.load(member)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"it is damaged, or is not a commit of Roundel's ({error})") from None


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The lock only avoids duplicate work, so a file system without locks is fine."""
    with path.open("w") as file:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file atomically, and flush it to disk."""
    descriptor, temporary = tempfile.mkstemp(".partial", f"{path.name}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(file)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
        os.fsync(folder)
    os.close(folder)
