"""Makes new workers cheap: each is forked from one process that has imported PyTorch already.

The launcher starts this file as a proxy. The forked worker takes over the proxy's host, environment
and output, and if either of the two is killed, so is the other. Every few workers are real
processes instead, which the launcher has to watch and to clean up after.
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import sys
import tempfile
import threading

NAMESPACES = ("net", "uts", "mnt")
REAL_EVERY = 8


def run_proxy(folder):
    os.environ["TMPDIR"] = f"{folder}/tmp"
    if int(os.environ["ROUNDEL_ELASTIC"]) % REAL_EVERY == 0:
        os.environ["PYTHONPATH"] = os.path.dirname(os.path.dirname(__file__))
        os.execv(sys.executable, [sys.executable, "-m", "chaos.trainer", folder])
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(f"{folder}/fork-server")
        namespaces = [os.open(f"/proc/self/ns/{name}", os.O_RDONLY) for name in NAMESPACES]
        socket.send_fds(connection, [json.dumps(dict(os.environ)).encode()], [1, 2, *namespaces])
        code = int(connection.recv(16))
    if code < 0:
        os.kill(os.getpid(), -code)
    sys.exit(code)


def serve(folder):
    """Returns twice: with the server's pid, and with 0 in each worker."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{folder}/fork-server")
        listener.listen()
        if server := os.fork():
            return server
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            connection = listener.accept()[0]
            if os.fork() == 0:
                break
            connection.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    variables, descriptors, *_ = socket.recv_fds(connection, 1 << 20, 5)
    if worker := os.fork():
        _report_exit(worker, connection)
    connection.close()
    os.setsid()
    for target, descriptor in enumerate(descriptors[:2], 1):
        os.dup2(descriptor, target)
    for namespace in descriptors[2:]:
        assert ctypes.CDLL(None).setns(namespace, 0) == 0
    os.environ.update(json.loads(variables))
    os.chdir(os.environ["PWD"])
    tempfile.tempdir = None
    return 0


def _report_exit(worker, connection):
    def follow():
        with contextlib.suppress(OSError):
            connection.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)

    threading.Thread(target=follow, daemon=True).start()
    try:
        connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))
    finally:
        with contextlib.suppress(OSError):
            os.killpg(worker, signal.SIGKILL)  # Its data loaders, as the launcher would.
        os._exit(0)


if __name__ == "__main__":
    run_proxy(sys.argv[1])
