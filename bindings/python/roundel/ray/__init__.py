"""Runs jobs on a Ray cluster. See docs/guides/ray.md."""

from roundel.ray import ray_logger
from roundel.ray._executor import RayExecutor
from roundel.ray._old_executor import ElasticRayExecutor

__all__ = ["ElasticRayExecutor", "RayExecutor", "ray_logger"]
