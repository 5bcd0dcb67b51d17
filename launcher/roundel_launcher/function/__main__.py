"""`roundel run`, as the caller's child: when the caller dies, it ends the job."""

import ctypes
import signal
import sys

from roundel_launcher.cli import main

PR_SET_PDEATHSIG = 1

ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGINT)
raise SystemExit(main(["run", *sys.argv[1:]]))
