from horovod.spark import task
from roundel.spark import run, run_elastic

__all__ = ["run", "run_elastic", "task"]
