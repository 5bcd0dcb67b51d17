"""Starts a job from Python."""

from roundel import run

__all__ = ["run"]
