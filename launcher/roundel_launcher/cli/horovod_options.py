"""The flags and YAML keys that stand for a HOROVOD_ variable, which the core then converts."""

from collections.abc import Callable
from dataclasses import dataclass

NO = ("false", "no", "off", "n", "0", "")
YES = ("true", "yes", "on", "y", "1")


def number(text: str, unit: int = 1) -> str:
    try:
        value = float(text) * unit
    except ValueError:
        raise ValueError("must be a number") from None
    if value < 0:
        raise ValueError("must not be negative")
    return str(int(value) if value.is_integer() else value)


def megabytes(text: str) -> str:
    return number(text, 1 << 20)


def fraction(text: str) -> str:
    if float(value := number(text)) > 1:
        raise ValueError("must be from 0 to 1")
    return value


def cores(text: str) -> str:
    return ",".join(number(part) for part in text.split(","))


def controller(text: str) -> str:
    if (name := text.strip().lower()) not in ("gloo", "mpi"):
        raise ValueError("must be gloo or mpi")
    return name


def switch(text: str) -> str:
    return "0" if text.strip().lower() in NO else "1"


def opposite(text: str) -> str:
    return "1" if switch(text) == "0" else "0"


@dataclass(frozen=True)
class Option:
    variable: str
    key: str
    # Makes the variable's value, or raises ValueError.
    convert: Callable[[str], str]
    # Empty where `roundel run` has the flag already. A switch's flag has a --no- form too.
    flag: str

    @property
    def is_switch(self) -> bool:
        return self.convert in (switch, opposite)


def _option(name: str, key: str, convert: Callable[[str], str], flag: str | None = None) -> Option:
    """By default the flag is spelled as the key, without the section if that is a general one."""
    words = key.removeprefix("params.").removeprefix("library_options.")
    default = "--" + words.replace(".", "-").replace("_", "-")
    return Option(f"HOROVOD_{name}", key, convert, default if flag is None else flag)


OPTIONS = [
    _option("CONTROLLER", "controller", controller, ""),
    _option("FUSION_THRESHOLD", "params.fusion_threshold_mb", megabytes),
    _option("CYCLE_TIME", "params.cycle_time_ms", number),
    _option("CACHE_CAPACITY", "params.cache_capacity", number, ""),
    _option("HIERARCHICAL_ALLREDUCE", "params.hierarchical_allreduce", switch),
    _option("HIERARCHICAL_ALLGATHER", "params.hierarchical_allgather", switch),
    _option("TORUS_ALLREDUCE", "params.torus_allreduce", switch),
    _option("AUTOTUNE", "autotune.enabled", switch, "--autotune"),
    _option("AUTOTUNE_LOG", "autotune.log_file", str),
    _option("AUTOTUNE_WARMUP_SAMPLES", "autotune.warmup_samples", number),
    _option("AUTOTUNE_STEPS_PER_SAMPLE", "autotune.steps_per_sample", number),
    _option("AUTOTUNE_BAYES_OPT_MAX_SAMPLES", "autotune.bayes_opt_max_samples", number),
    _option("AUTOTUNE_GAUSSIAN_PROCESS_NOISE", "autotune.gaussian_process_noise", fraction),
    _option("TIMELINE", "timeline.filename", str),
    _option("TIMELINE_MARK_CYCLES", "timeline.mark_cycles", switch),
    _option("STALL_CHECK_DISABLE", "stall_check.enabled", opposite, "--stall-check"),
    _option("STALL_CHECK_TIME_SECONDS", "stall_check.warning_time_seconds", number),
    _option("STALL_SHUTDOWN_TIME_SECONDS", "stall_check.shutdown_time_seconds", number),
    _option("MPI_THREADS_DISABLE", "library_options.mpi_threads_disable", switch),
    _option("NUM_NCCL_STREAMS", "library_options.num_nccl_streams", number),
    _option("THREAD_AFFINITY", "library_options.thread_affinity", cores),
    _option("GLOO_TIMEOUT_SECONDS", "library_options.gloo_timeout_seconds", number),
    _option("LOG_LEVEL", "logging.level", str, ""),
    _option("LOG_HIDE_TIME", "logging.with_timestamp", opposite, ""),
    _option("LOG_HIDE_TIME", "logging.hide_timestamp", switch, "--log-hide-timestamp"),
]
