from roundel_launcher.backends.ray.actor import RankActor as BaseHorovodWorker

__all__ = ["BaseHorovodWorker"]
