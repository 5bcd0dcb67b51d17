from roundel.ray import RayExecutor

__all__ = ["RayExecutor"]
