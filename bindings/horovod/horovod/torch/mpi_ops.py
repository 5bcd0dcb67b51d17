"""The collectives and the queries."""

from roundel.torch import *  # noqa: F403
