"""`RayExecutor`. It imports Ray only once a job starts."""

import functools
import math
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from roundel._arguments import (
    as_args,
    as_kwargs,
    check_cooldown_range,
    check_count,
    check_function,
    check_installed,
    check_positive,
)
from roundel.ray._settings import Settings

if TYPE_CHECKING:
    from roundel_launcher.api.ray.fixed import FixedJob

Result = TypeVar("Result")
Callbacks = Sequence[Callable[[Any], object]] | None


class RayExecutor:
    """Runs functions on the ranks of a job on [Ray](../guides/ray.md).

    Give it `num_workers`, or `num_hosts` with `num_workers_per_host`, or for an elastic job
    `min_workers`. If a rank fails, the job ends, and the RuntimeError names the rank and its host.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: float | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[int] | None = None,
        elastic_timeout: float = 600,
        override_discovery: bool = True,
    ) -> None:
        if not isinstance(settings, Settings | None):
            raise TypeError(
                f"settings must come from create_settings(), but is {settings!r}; "
                "give the number of ranks as num_workers=..."
            )
        sizes = {"num_workers": num_workers, "num_hosts": num_hosts, "min_workers": min_workers}
        if max_workers is not None and min_workers is None:
            raise ValueError("max_workers needs min_workers, which makes the job elastic")
        if sum(size is not None for size in sizes.values()) != 1:
            raise ValueError("give exactly one of num_workers, num_hosts and min_workers")
        for name, size in (*sizes.items(), ("num_workers_per_host", num_workers_per_host)):
            check_count(name, size)
        self._size = num_hosts * num_workers_per_host if num_hosts else num_workers
        check_count("num_hosts * num_workers_per_host", self._size)
        check_count("max_workers", max_workers, min_workers or 1, math.inf)
        check_count("reset_limit", reset_limit, 0, math.inf)
        check_positive("elastic_timeout", elastic_timeout)
        check_cooldown_range(cooldown_range)
        check_positive("cpus_per_worker", cpus_per_worker)
        if gpus_per_worker and not use_gpu:
            raise ValueError("gpus_per_worker needs use_gpu=True")
        check_positive("gpus_per_worker", gpus_per_worker if use_gpu else None)
        self.settings = settings or Settings()
        self._hosts = num_hosts
        self._resources = cpus_per_worker, (gpus_per_worker or 1) if use_gpu else 0
        self._may_use_current_group = use_current_placement_group
        self._min_workers = min_workers
        self._limits = max_workers, reset_limit, elastic_timeout, cooldown_range
        self._overrides_discovery = override_discovery
        # What `start` sets: a fixed job, or the function that runs an elastic one.
        self._job: FixedJob | None = None
        self._run_elastic: Callable[..., list[Any]] | None = None
        self._finalizer: weakref.finalize[[], RayExecutor] | None = None

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: str | Iterable[str] | None = None,
    ) -> Settings:
        """`start` waits `placement_group_timeout_s` for its resources. `nics` is `ROUNDEL_IFACE`.

        A `timeout_s` above 300 becomes `ROUNDEL_START_TIMEOUT`. No ssh is used.
        """
        return Settings(timeout_s, placement_group_timeout_s, nics)

    def start(
        self,
        executable_cls: Callable[..., Any] | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, object] | None = None,
    ) -> None:
        """Start the ranks, and build an `executable_cls` in each. They call `init` themselves.

        It raises TimeoutError if the cluster has no room. An elastic job starts in each `run`.
        """
        check_installed("roundel.ray", "ray", "cryptography")
        from roundel_launcher.api.cluster_job import Elasticity, checked_variables
        from roundel_launcher.api.ray import elastic, fixed, placement
        from roundel_launcher.backends.ray import calls, node

        if self._job and not self._job.has_ended():
            raise RuntimeError("the executor has been started already; call shutdown() first")
        variables = {**self.settings.variables(), **(extra_env_vars or {})}
        checked = checked_variables(variables, self.settings.nics)
        resources = node.Resources(*self._resources)
        args = as_args("executable_args", executable_args)
        kwargs = as_kwargs("executable_kwargs", executable_kwargs)
        build = functools.partial(calls.build_executable, executable_cls, args, kwargs)
        if self._min_workers:
            limits = Elasticity(self._min_workers, *self._limits)
            options = build, resources, limits, checked, self._discovery()
            self._run_elastic = functools.partial(elastic.run, *options)
            return
        assert self._size
        call, timeout = calls.pickle_call(build), self.settings.placement_group_timeout_s
        where = placement.Placement(
            self._size, self._hosts, resources, self._may_use_current_group, timeout
        )
        self._job = job = fixed.FixedJob(where, checked)
        # If the program drops the executor, submitted calls finish and then the job ends.
        if self._finalizer:
            self._finalizer.detach()
        self._finalizer = weakref.finalize(self, job.finish)
        self._finalizer.atexit = False
        job.results(job.submit(call))

    def run(
        self,
        fn: Callable[..., Result],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Callbacks = None,
    ) -> list[Result]:
        """Call `fn(*args, **kwargs)` on each rank, and return the results by rank.

        In an elastic job, each of the `callbacks` gets what ranks pass to `ray_logger.log`.
        """
        check_function("fn", fn)
        if self._run_elastic:
            call = functools.partial(fn, *as_args("args", args), **as_kwargs("kwargs", kwargs))
            return self._run_elastic(call, callbacks or ())
        _warn_of(callbacks)
        return self._fixed_job().results(self.run_remote(fn, args, kwargs))

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """As `run`, but return each rank's ObjectRef at once. Calls run in their order."""
        from roundel_launcher.backends.ray import calls

        check_function("fn", fn)
        arguments = as_args("args", args), as_kwargs("kwargs", kwargs)
        return self._fixed_job().submit(calls.pickle_call(fn, *arguments))

    def execute(self, fn: Callable[[Any], Result], callbacks: Callbacks = None) -> list[Result]:
        """Call `fn(executable)` on each rank, and return the results by rank."""
        _warn_of(callbacks)
        return self._execute(fn, slice(None))

    def execute_single(self, fn: Callable[[Any], Result]) -> Result:
        """Call `fn(executable)` on rank 0, and return its result."""
        return self._execute(fn, slice(1))[0]

    def shutdown(self) -> None:
        """End the ranks, even during a call, and release the job's actors and placement group."""
        if self._job:
            self._job.shutdown()
        self._job = self._run_elastic = None

    @property
    def workers(self) -> list[Any]:
        """Each rank's actor. `execute.remote(fn)` on one calls `fn(executable)` on its rank."""
        return list(self._fixed_job().actors)

    @property
    def adapter(self) -> "RayExecutor":
        return self  # Horovod's programs read `executor.adapter.workers`.

    def _execute(self, fn: Callable[[Any], Result], ranks: slice) -> list[Result]:
        from roundel_launcher.backends.ray import calls

        check_function("fn", fn)
        job = self._fixed_job()
        return job.results(job.submit(calls.pickle_call(calls.call_with_executable, [fn]), ranks))

    def _fixed_job(self) -> "FixedJob":
        if self._run_elastic:
            raise RuntimeError("an elastic job's workers last for one call, so it has only run()")
        if self._job is None:
            raise RuntimeError("the executor has no workers; call start() first")
        return self._job

    def _discovery(self) -> Callable[[], Mapping[str, int]] | None:
        if self._overrides_discovery:
            return None
        find = getattr(self.settings.discovery, "find_available_hosts_and_slots", None)
        if find is None:
            raise ValueError(
                "override_discovery=False needs a settings.discovery that has the method "
                "find_available_hosts_and_slots"
            )
        return functools.partial(find)


def _warn_of(callbacks: Callbacks) -> None:
    if callbacks:
        warnings.warn("callbacks are called only in an elastic job", stacklevel=3)
