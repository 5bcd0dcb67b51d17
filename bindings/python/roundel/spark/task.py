"""What a rank gets from its Spark task: GPUs, and its rows of a DataFrame."""

import json
import math
import os
from collections.abc import Iterator
from typing import Any

from roundel._arguments import check_count

__all__ = ["Partition", "get_available_devices", "get_partition"]
# Describes the tasks of this host, in the order of their slots.
TASKS_VARIABLE = "_ROUNDEL_SPARK_TASKS"


class Partition:
    """One rank's rows, in a file on its executor's disk.

    `table` is a `pyarrow.Table` that maps the file into memory, and `index` the partition's number.
    `total_rows` counts the rows of all ranks.
    """

    def __init__(self, table: Any, index: int, total_rows: int, max_rows: int) -> None:
        self.table = table
        self.index = index
        self.total_rows = total_rows
        self._max_rows = max_rows

    def batches(self, batch_size: int, pad: bool = True) -> Iterator[Any]:
        """Yield each row once, in `pyarrow.RecordBatch`es. Call it again for each epoch.

        With `pad`, a rank that runs out of rows gets empty batches, so that all ranks take the same
        number of steps.
        """
        import pyarrow as pa

        check_count("batch_size", batch_size, 1, math.inf)
        empty = pa.RecordBatch.from_pylist([], schema=self.table.schema)
        for start in range(0, self._max_rows if pad else self.table.num_rows, batch_size):
            if start >= self.table.num_rows:
                yield empty
                continue
            batch, *rest = self.table.slice(start, batch_size).combine_chunks().to_batches()
            if rest:
                raise ValueError("a column of this batch exceeds 2 GiB; lower batch_size")
            yield batch


def get_partition() -> Partition:
    """Return this rank's rows of the DataFrame that `run` was given as `data`."""
    import pyarrow as pa

    job, task = _own_task()
    if not task["path"]:
        raise RuntimeError("this job has no DataFrame; pass one to roundel.spark.run as data")
    table = pa.ipc.open_stream(pa.memory_map(task["path"])).read_all()
    if table.num_rows != task["rows"]:
        raise RuntimeError(f"only {table.num_rows} of this rank's {task['rows']} rows can be read")
    return Partition(table, task["partition"], job["total_rows"], job["max_rows"])


def get_available_devices() -> list[str]:
    """Return the addresses of the GPUs that Spark has given this rank's task."""
    return list(_own_task()[1]["gpus"])


def _own_task() -> tuple[dict[str, Any], dict[str, Any]]:
    if TASKS_VARIABLE not in os.environ:
        raise RuntimeError("this process is not a rank of roundel.spark.run or run_elastic")
    job = json.loads(os.environ[TASKS_VARIABLE])
    slot = os.environ.get("ROUNDEL_SLOT") or os.environ["HOROVOD_LOCAL_RANK"]
    return job, job["tasks"][int(slot)]
