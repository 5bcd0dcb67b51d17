"""Data-parallel training. Import `roundel.torch` or `roundel.numpy`."""

from roundel import _core
from roundel._core import RoundelInternalError

__all__ = ["RoundelInternalError", "__version__"]
__version__ = _core.version()
