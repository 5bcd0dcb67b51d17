"""`roundel run` or `horovodrun`, as the caller's child: when the caller dies, it ends the job."""

import ctypes
import os
import signal
import sys

from roundel_launcher import backends
from roundel_launcher.backends import cluster
from roundel_launcher.cli import horovodrun, main

PR_SET_PDEATHSIG = 1

ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGINT)
if socket_name := os.environ.pop(cluster.SOCKET_VARIABLE, None):
    backends.BACKENDS.insert(0, cluster.backend(socket_name))
raise SystemExit(horovodrun(sys.argv[2:]) if sys.argv[1] == "horovodrun" else main())
