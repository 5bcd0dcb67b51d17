"""Runs a script as an elastic job, and collects the records that its workers print."""

import inspect
import json

from harness import run_script

PRELUDE = """
import json, os, signal, sys, time
import numpy as np
import roundel.numpy as rd
from roundel import elastic

WORKER = int(os.environ["ROUNDEL_ELASTIC"])

def emit(**record):
    os.write(1, (json.dumps(record | {"worker": WORKER}) + "\\n").encode())

def die_if(worker, holds=True):
    if worker == WORKER and holds:
        os.kill(os.getpid(), signal.SIGKILL)

def wait_for_size(state, size):
    while rd.size() < size:
        time.sleep(0.02)
        state.commit()
"""


def run_elastic(ranks, source, *flags, fewest=1, **options):
    """Return the result, and all records that the workers emitted."""
    script = PRELUDE + inspect.cleandoc(source)
    result = run_script(ranks, script, "--min-np", fewest, *flags, **options)
    lines = [line[line.index("{") :] for line in result.stdout.splitlines() if "{" in line]
    return result, [json.loads(line) for line in lines]


def with_key(key, records):
    return [record for record in records if key in record]
