"""Starts the `roundel-bench` program that lies inside the package."""

import os
import sys
from pathlib import Path

from roundel_launcher.commands.info import prefix


def main() -> None:
    # No framework loads NCCL for this program, so it is shown the copy that PyTorch installs.
    folders = [Path(entry, "nvidia/nccl/lib") for entry in sys.path]
    search = [os.environ.get("LD_LIBRARY_PATH"), *(str(f) for f in folders if f.is_dir())]
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, search))}
    os.execve(prefix() / "bin/roundel-bench", ["roundel-bench", *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
