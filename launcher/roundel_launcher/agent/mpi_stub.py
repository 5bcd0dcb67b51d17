"""What mpirun starts in place of a rank. `stub_server.py` says why, and is the other end.

It hands over what MPI has given it, and exits with 0 when the supervisor disconnects.
"""

import contextlib
import marshal
import os
import signal
import socket
import sys


def main(rank_variable: str) -> None:
    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2"):
        signal.signal(getattr(signal, f"SIG{name}"), signal.SIG_IGN)
    with open("/proc/self/environ", "rb") as file:  # Python may have added to os.environ.
        environment = file.read()
    spec = (int(os.environ[rank_variable]), environment, sorted(os.sched_getaffinity(0)))
    # Hydra's ranks reach it through a socket that they inherit.
    is_hydra = rank_variable == "PMI_RANK"
    inherited = [int(os.environ["PMI_FD"])] if is_hydra and "PMI_FD" in os.environ else []
    with open(os.memfd_create("spec"), "w+b") as file, socket.socket(socket.AF_UNIX) as connection:
        marshal.dump(spec, file)
        file.seek(0)
        with contextlib.suppress(ConnectionError):  # The job is over.
            connection.connect(f"\0{os.environ['ROUNDEL_MPI_STUBS']}")
            socket.send_fds(connection, [b"."], [file.fileno(), *inherited])
            connection.recv(1)


if __name__ == "__main__":
    main(sys.argv[1])
