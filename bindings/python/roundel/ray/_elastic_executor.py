"""Horovod's older interface to elastic jobs on Ray."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from roundel.ray._executor import Callbacks, RayExecutor, Result
from roundel.ray._settings import Settings


class ElasticRayExecutor:
    """An elastic `RayExecutor` whose limits are in its settings, as in older Horovod programs."""

    def __init__(
        self,
        settings: Settings,
        use_gpu: bool = False,
        cpus_per_slot: float = 1,
        gpus_per_slot: float | None = None,
        env_vars: Mapping[str, object] | None = None,
        override_discovery: bool = True,
    ) -> None:
        self.settings = settings
        self._variables = env_vars
        self._executor = RayExecutor(
            settings,
            cpus_per_worker=cpus_per_slot,
            use_gpu=use_gpu,
            gpus_per_worker=gpus_per_slot,
            min_workers=settings.min_num_proc,
            max_workers=settings.max_num_proc,
            reset_limit=settings.reset_limit,
            cooldown_range=settings.cooldown_range,
            elastic_timeout=settings.elastic_timeout,
            override_discovery=override_discovery,
        )

    @staticmethod
    def create_settings(
        min_num_proc: int = 1,
        max_num_proc: int | None = None,
        reset_limit: int | None = None,
        elastic_timeout: float = 600,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        nics: str | Iterable[str] | None = None,
        min_np: int | None = None,
        max_np: int | None = None,
        **kwargs: Any,
    ) -> Settings:
        """Of the further arguments, only `cooldown_range` has an effect."""
        return Settings(
            timeout_s,
            nics=nics,
            min_num_proc=min_num_proc if min_np is None else min_np,
            max_num_proc=max_num_proc if max_np is None else max_np,
            reset_limit=reset_limit,
            elastic_timeout=elastic_timeout,
            cooldown_range=kwargs.get("cooldown_range"),
        )

    def start(self) -> None:
        """Call it before `run`."""
        self._executor.start(extra_env_vars=self._variables)

    def run(self, worker_fn: Callable[[], Result], callbacks: Callbacks = None) -> list[Result]:
        """As `RayExecutor.run`."""
        return self._executor.run(worker_fn, callbacks=callbacks)
