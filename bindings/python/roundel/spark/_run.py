"""`run` and `run_elastic`. They import Spark only when they are called."""

import dataclasses
import io
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any, TypeVar

from roundel._arguments import (
    as_args,
    as_kwargs,
    check_count,
    check_function,
    check_installed,
    check_positive,
)
from roundel._limits import MAX_RANKS

if TYPE_CHECKING:
    from roundel_launcher.api.spark.run import SparkJob

Result = TypeVar("Result")
START_TIMEOUT = 600


def run(
    fn: Callable[..., Result],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,
    use_gloo: bool | None = None,
    extra_mpi_args: str | None = None,
    env: Mapping[str, object] | None = None,
    stdout: IO[str] | None = None,
    stderr: IO[str] | None = None,
    verbose: int = 1,
    nics: str | Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    executable: str | None = None,
    data: Any = None,
) -> list[Result]:
    """Call `fn(*args, **kwargs)` on each rank of a job on [Spark](../guides/spark.md).

    It returns the results by rank. `num_proc` defaults to the number of partitions of the DataFrame
    `data`, or else to `spark.default.parallelism`, or else to the number of tasks that Spark can
    run at once. It raises TimeoutError if Spark does not run that many within `start_timeout`
    seconds, by default 600. If a rank fails, the RuntimeError names it and its host.

    `env` holds variables for the ranks, `nics` is `ROUNDEL_IFACE`, and `executable` is the ranks'
    Python. Their output goes to `stdout` and `stderr`, which are open text files. `verbose=2` says
    what is started where. The ranks never use MPI.
    """
    for_data = () if data is None else ("pandas", "pyarrow")
    check_installed("roundel.spark.run", "pyspark", "cryptography", *for_data)
    check_count("num_proc", num_proc)
    if use_mpi or extra_mpi_args:
        warnings.warn("jobs on Spark do not use MPI, so its arguments have no effect", stacklevel=2)
    output = stdout, stderr, prefix_output_with_timestamp
    job = _job(fn, args, kwargs, start_timeout, env, nics, verbose, *output)
    return dataclasses.replace(job, python=executable).run(num_proc, data)


def run_elastic(
    fn: Callable[..., Result],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    start_timeout: float | None = None,
    elastic_timeout: float | None = None,
    reset_limit: int | None = None,
    env: Mapping[str, object] | None = None,
    stdout: IO[str] | None = None,
    stderr: IO[str] | None = None,
    verbose: int = 1,
    nics: str | Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Result]:
    """As `run`, for an elastic job. The results are those of the ranks that it had at its end.

    It starts with `num_proc` ranks, which is also the default of both bounds. `min_np` and `max_np`
    are older names for them.
    """
    check_installed("roundel.spark.run_elastic", "pyspark", "cryptography")
    from roundel_launcher.api.cluster_job import Elasticity
    from roundel_launcher.api.spark.run import default_size

    fewest = min_num_proc if min_np is None else min_np
    most = max_num_proc if max_np is None else max_np
    check_count("min_num_proc", fewest)
    check_count("max_num_proc", most, fewest or 1)
    if num_proc is None:
        num_proc = min(max(default_size(), fewest or 1), most or MAX_RANKS)
    check_count("num_proc", num_proc, fewest or 1, most or MAX_RANKS)
    check_count("reset_limit", reset_limit, 0, math.inf)
    check_positive("elastic_timeout", elastic_timeout)
    output = stdout, stderr, prefix_output_with_timestamp
    job = _job(fn, args, kwargs, start_timeout, env, nics, verbose, *output)
    limits = Elasticity(fewest or num_proc, most or num_proc, reset_limit, elastic_timeout)
    return job.run_elastic(num_proc, limits)


def _job(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    start_timeout: float | None,
    env: Mapping[str, object] | None,
    nics: str | Iterable[str] | None,
    verbose: int,
    stdout: IO[str] | None,
    stderr: IO[str] | None,
    shows_time: bool,
) -> "SparkJob":
    from roundel_launcher.api import caller
    from roundel_launcher.api.cluster_job import checked_variables
    from roundel_launcher.api.spark.run import SparkJob

    check_function("fn", fn)
    streams = {"stdout": stdout, "stderr": stderr}
    for name, stream in streams.items():
        is_binary = isinstance(stream, io.RawIOBase | io.BufferedIOBase)
        if stream is not None and (is_binary or not hasattr(stream, "write")):
            raise TypeError(f"{name} must be a file that is open for text, not {stream!r}")
    if start_timeout is None:
        start_timeout = float(os.environ.get("HOROVOD_SPARK_START_TIMEOUT") or START_TIMEOUT)
    check_positive("start_timeout", start_timeout)
    return SparkJob(
        caller.Call(fn, as_args("args", args), as_kwargs("kwargs", kwargs)),
        checked_variables(env, nics),
        caller.OutputParser(None, streams, shows_time),
        start_timeout,
        ["--verbose"] * (verbose >= 2),
    )
