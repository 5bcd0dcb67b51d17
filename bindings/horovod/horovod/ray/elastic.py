from roundel.ray import ElasticRayExecutor

__all__ = ["ElasticRayExecutor"]
