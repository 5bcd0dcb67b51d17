"""Runs jobs on a Ray cluster. See docs/guides/ray.md."""

from roundel.ray import ray_logger
from roundel.ray._elastic_executor import ElasticRayExecutor
from roundel.ray._executor import RayExecutor

__all__ = ["ElasticRayExecutor", "RayExecutor", "ray_logger"]
