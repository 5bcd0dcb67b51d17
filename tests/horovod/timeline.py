"""The texts that programs look for in a timeline."""

import tempfile
import time
from pathlib import Path

import horovod.torch as hvd
from outcomes import numbers

TEXTS = "allreduce.seen NEGOTIATE_ALLREDUCE ALLREDUCE CYCLE_START start_time_since_epoch_in_micros"


def case_timeline():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(hvd.broadcast_object(folder, name="folder"), "timeline.json")
        hvd.start_timeline(str(path), mark_cycles=True)
        for _ in range(3):  # Horovod starts it in the background.
            time.sleep(0.05)
            hvd.allreduce(numbers(2), name="seen")
        hvd.stop_timeline()
        deadline = time.monotonic() + 10
        while not all(found := [text in path.read_text() for text in TEXTS.split()]):
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        hvd.barrier()
    yield "texts", found
