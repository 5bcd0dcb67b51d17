"""Data-parallel training. Import `roundel.torch` or `roundel.numpy`."""

from roundel import _core
from roundel._core import NonFiniteError, RoundelInternalError
from roundel._run import run

__all__ = ["NonFiniteError", "RoundelInternalError", "__version__", "run"]
__version__ = _core.version()
