"""Runs jobs on a Spark cluster. See docs/guides/spark.md."""

from roundel.spark import task
from roundel.spark._run import run, run_elastic

__all__ = ["run", "run_elastic", "task"]
