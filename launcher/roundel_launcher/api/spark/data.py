"""Turns a DataFrame into an RDD of Arrow batches, with one partition for each rank."""

from collections.abc import Iterator
from typing import Any


def batches_of(frame: Any, ranks: int | None) -> tuple[Any, bytes]:
    """Returns an RDD of (batch, number of rows), and the schema. Both are in Arrow's IPC format.

    Each partition ends with (b"", its total number of rows), by which a task knows it is complete.

    The tasks cannot run in `mapInArrow` itself: Spark drops the partitions that it knows are empty.
    """
    import pyarrow as pa
    from pyspark.sql import DataFrame
    from pyspark.sql.pandas.types import to_arrow_schema

    if not isinstance(frame, DataFrame):
        raise TypeError(f"data must be a Spark DataFrame, not {type(frame).__name__}")
    has_to_arrow = hasattr(DataFrame, "toArrow")  # From Spark 4 on.
    # `mapInArrow` looks columns up by name, which fails if one has a dot or appears twice.
    names, frame = frame.columns, frame.toDF(*(f"c{at}" for at in range(len(frame.columns))))
    schema = frame.limit(0).toArrow().schema if has_to_arrow else to_arrow_schema(frame.schema)

    def serialize(batches: Iterator[Any]) -> Iterator[Any]:
        def row(data: bytes, count: int) -> Any:
            return pa.record_batch([[data], [count]], names=["batch", "rows"])

        total = 0
        for batch in batches:
            total += batch.num_rows
            # A rank with no rows must see the same types as the others, such as of timestamps.
            for part in pa.Table.from_batches([batch]).cast(schema).to_batches():
                yield row(part.serialize().to_pybytes(), part.num_rows)
        yield row(b"", total)

    divided = frame.repartition(ranks) if ranks else frame
    rdd = divided.mapInArrow(serialize, "batch binary, rows long").rdd
    if (missing := (ranks or 1) - rdd.getNumPartitions()) > 0:
        rdd = rdd.union(rdd.context.parallelize([(b"", 0)] * missing, missing))
    named = pa.schema(field.with_name(name) for field, name in zip(schema, names, strict=True))
    return rdd, named.serialize().to_pybytes()
