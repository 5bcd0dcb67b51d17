"""PyTorch calls this as it is imported, so a rank that never imports Roundel is covered too."""

import os


def install() -> None:
    """This runs in every program that imports PyTorch, so outside a job it loads nothing."""
    if "ROUNDEL_LAUNCHER" in os.environ:
        from roundel import _loopback_store

        _loopback_store.install()
