"""A backend for Ray Train. See docs/guides/ray.md#ray-train."""

from roundel_launcher.api.ray.train import RoundelConfig

__all__ = ["RoundelConfig"]
