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
class Knob:
    variable: str
    key: str
    # Makes the variable's value, or raises ValueError.
    convert: Callable[[str], str]
    # Empty where `roundel run` has the flag already. That of a switch has a --no- form too.
    flag: str = ""

    @property
    def is_switch(self) -> bool:
        return self.convert in (switch, opposite)


_ROWS: list[tuple[str, str, Callable[[str], str], str]] = [
    ("CONTROLLER", "controller", controller, ""),
    ("FUSION_THRESHOLD", "params.fusion_threshold_mb", megabytes, "--fusion-threshold-mb"),
    ("CYCLE_TIME", "params.cycle_time_ms", number, "--cycle-time-ms"),
    ("CACHE_CAPACITY", "params.cache_capacity", number, ""),
    (
        "HIERARCHICAL_ALLREDUCE",
        "params.hierarchical_allreduce",
        switch,
        "--hierarchical-allreduce",
    ),
    (
        "HIERARCHICAL_ALLGATHER",
        "params.hierarchical_allgather",
        switch,
        "--hierarchical-allgather",
    ),
    ("TORUS_ALLREDUCE", "params.torus_allreduce", switch, "--torus-allreduce"),
    ("AUTOTUNE", "autotune.enabled", switch, "--autotune"),
    ("AUTOTUNE_LOG", "autotune.log_file", str, "--autotune-log-file"),
    ("AUTOTUNE_WARMUP_SAMPLES", "autotune.warmup_samples", number, "--autotune-warmup-samples"),
    (
        "AUTOTUNE_STEPS_PER_SAMPLE",
        "autotune.steps_per_sample",
        number,
        "--autotune-steps-per-sample",
    ),
    (
        "AUTOTUNE_BAYES_OPT_MAX_SAMPLES",
        "autotune.bayes_opt_max_samples",
        number,
        "--autotune-bayes-opt-max-samples",
    ),
    (
        "AUTOTUNE_GAUSSIAN_PROCESS_NOISE",
        "autotune.gaussian_process_noise",
        fraction,
        "--autotune-gaussian-process-noise",
    ),
    ("TIMELINE", "timeline.filename", str, "--timeline-filename"),
    ("TIMELINE_MARK_CYCLES", "timeline.mark_cycles", switch, "--timeline-mark-cycles"),
    ("STALL_CHECK_DISABLE", "stall_check.enabled", opposite, "--stall-check"),
    (
        "STALL_CHECK_TIME_SECONDS",
        "stall_check.warning_time_seconds",
        number,
        "--stall-check-warning-time-seconds",
    ),
    (
        "STALL_SHUTDOWN_TIME_SECONDS",
        "stall_check.shutdown_time_seconds",
        number,
        "--stall-check-shutdown-time-seconds",
    ),
    (
        "MPI_THREADS_DISABLE",
        "library_options.mpi_threads_disable",
        switch,
        "--mpi-threads-disable",
    ),
    ("NUM_NCCL_STREAMS", "library_options.num_nccl_streams", number, "--num-nccl-streams"),
    ("THREAD_AFFINITY", "library_options.thread_affinity", cores, "--thread-affinity"),
    (
        "GLOO_TIMEOUT_SECONDS",
        "library_options.gloo_timeout_seconds",
        number,
        "--gloo-timeout-seconds",
    ),
    ("LOG_LEVEL", "logging.level", str, ""),
    ("LOG_HIDE_TIME", "logging.with_timestamp", opposite, ""),
    ("LOG_HIDE_TIME", "logging.hide_timestamp", switch, "--log-hide-timestamp"),
]
KNOBS = [Knob(f"HOROVOD_{name}", key, convert, flag) for name, key, convert, flag in _ROWS]
