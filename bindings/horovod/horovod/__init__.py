"""Horovod's interface for PyTorch, served by Roundel: `import horovod.torch as hvd`."""

from horovod.runner import run

__all__ = ["__version__", "run"]
# The release whose interface this is. Programs compare it with the oldest that they support.
__version__ = "0.28.1"
