"""Turns a DataFrame into an RDD of Arrow batches, with one partition for each rank."""

from collections.abc import Iterator
from typing import Any


def batches_of(frame: Any, ranks: int | None) -> tuple[Any, bytes]:
    """The RDD, whose rows are (batch, number of rows), and the schema, as Arrow's IPC messages.

    The tasks cannot run in `mapInArrow` itself: Spark drops the partitions that it knows are empty.
    """
    import pyarrow as pa
    from pyspark.sql import DataFrame
    from pyspark.sql.pandas.types import to_arrow_schema

    if not isinstance(frame, DataFrame):
        raise TypeError(f"data must be a Spark DataFrame, not {type(frame).__name__}")
    has_to_arrow = hasattr(DataFrame, "toArrow")  # From Spark 4 on.
    schema = frame.limit(0).toArrow().schema if has_to_arrow else to_arrow_schema(frame.schema)

    def serialize(batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            # A rank with no rows must see the same types as the others, such as of timestamps.
            for part in pa.Table.from_batches([batch]).cast(schema).to_batches():
                columns = [[part.serialize().to_pybytes()], [part.num_rows]]
                yield pa.record_batch(columns, names=["batch", "rows"])

    divided = frame.repartition(ranks) if ranks else frame
    rdd = divided.mapInArrow(serialize, "batch binary, rows long").rdd
    if (missing := (ranks or 1) - rdd.getNumPartitions()) > 0:
        rdd = rdd.union(rdd.context.parallelize([], missing))
    return rdd, schema.serialize().to_pybytes()
