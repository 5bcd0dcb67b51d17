"""The collectives and the queries."""

from horovod.torch import compression as _compression
from roundel.torch import *  # noqa: F403

Compression = _compression.Compression  # type: ignore[misc]
