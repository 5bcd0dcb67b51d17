from roundel.ray.ray_logger import log

__all__ = ["log"]
