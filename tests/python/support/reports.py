"""A program for tests of the rendezvous, and the check of what it prints."""

import json
import re
import sys

from harness import assert_succeeded

SOURCE = """
import json, os, socket
import numpy as np, roundel.numpy as rd
for _ in range(2):
    rd.init()
    total = rd.allreduce(np.full(300_000, rd.rank() + 1.0), op=rd.Sum)
    assert (total == rd.size() * (rd.size() + 1) / 2).all()
    report = {"rank": rd.rank(), "size": rd.size(), "local_size": rd.local_size(),
              "host": socket.gethostname(), "mpi": rd.mpi_enabled()}
    rd.barrier()
    rd.shutdown()
maps = open("/proc/self/maps").read().split()
report["libraries"] = sorted({path for path in maps if "/libmpi" in path})
os.write(1, f"report {json.dumps(report)}\\n".encode())
"""
PROGRAM = [sys.executable, "-c", SOURCE]


def check_job(result, hosts, *, mpi=False):
    """Expect one job with rank k on `hosts[k]`, and return the ranks' reports."""
    assert_succeeded(result)
    reports = [json.loads(text) for text in re.findall(r"report (\{.*?\})", result.stdout)]
    reports.sort(key=lambda report: report["rank"])
    seen = [[r[key] for key in ("rank", "size", "local_size", "host", "mpi")] for r in reports]
    assert seen == [[k, len(hosts), hosts.count(host), host, mpi] for k, host in enumerate(hosts)]
    return reports
