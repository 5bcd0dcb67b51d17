"""What `create_settings` returns."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from roundel._arguments import check_positive

# The default of ROUNDEL_START_TIMEOUT.
START_TIMEOUT = 300


@dataclass
class Settings:
    timeout_s: float = 30
    placement_group_timeout_s: float = 100
    nics: str | Iterable[str] | None = None
    # An object with `find_available_hosts_and_slots()`, for `override_discovery=False`.
    discovery: Any = None
    # Only `ElasticRayExecutor` reads these.
    min_num_proc: int = 1
    max_num_proc: int | None = None
    reset_limit: int | None = None
    elastic_timeout: float = 600
    cooldown_range: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        check_positive("timeout_s", self.timeout_s)
        check_positive("placement_group_timeout_s", self.placement_group_timeout_s)

    def variables(self) -> dict[str, object]:
        """`timeout_s` only lengthens the timeout, since ranks may load data before `init`."""
        is_longer = self.timeout_s > START_TIMEOUT and "ROUNDEL_START_TIMEOUT" not in os.environ
        return {"ROUNDEL_START_TIMEOUT": self.timeout_s} if is_longer else {}
