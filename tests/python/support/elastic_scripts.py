"""Runs a script as an elastic job, and gathers the facts that its workers print."""

import inspect
import json

from harness import run_script

PRELUDE = """
import json, os, signal, sys, time
import numpy as np
import roundel.numpy as rd
from roundel import elastic

WORKER = int(os.environ["ROUNDEL_ELASTIC"])

def say(**facts):
    os.write(1, (json.dumps(facts | {"worker": WORKER}) + "\\n").encode())

def die_if(worker, holds=True):
    if worker == WORKER and holds:
        os.kill(os.getpid(), signal.SIGKILL)

def wait_for_size(state, size):
    while rd.size() < size:
        time.sleep(0.02)
        state.commit()
"""


def run_elastic(ranks, source, *flags, fewest=1, **options):
    """The result, and all that the workers said."""
    script = PRELUDE + inspect.cleandoc(source)
    result = run_script(ranks, script, "--min-np", fewest, *flags, **options)
    lines = [line[line.index("{") :] for line in result.stdout.splitlines() if "{" in line]
    return result, [json.loads(line) for line in lines]


def having(key, said):
    return [facts for facts in said if key in facts]
