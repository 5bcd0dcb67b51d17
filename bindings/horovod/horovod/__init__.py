"""Horovod's interface, served by Roundel: PyTorch, TensorFlow, Keras, Ray and Spark."""

from horovod.runner import run

__all__ = ["__version__", "run"]
# The Horovod release whose interface this is. Programs check it against their minimum version.
__version__ = "0.28.1"
