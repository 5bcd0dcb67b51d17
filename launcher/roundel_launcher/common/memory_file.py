"""A file for whatever wants a path. It is never on a disk, and cannot outlive this process."""

import os


class MemoryFile:
    """This user's processes on this host can open `path`."""

    def __init__(self, data: bytes = b"") -> None:
        self._descriptor = os.memfd_create("roundel")
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.replace(data)

    def __enter__(self) -> "MemoryFile":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def replace(self, data: bytes) -> None:
        """A reader gets all of the old data or all of the new."""
        with open(os.memfd_create("roundel"), "wb") as file:
            file.write(data)
            file.flush()
            os.dup2(file.fileno(), self._descriptor, inheritable=False)
