"""Spark's broadcast variables and accumulators, for a rank.

PySpark's own objects work only in its worker processes, and a rank is not one of those. So the call
carries each broadcast value to the ranks, and their results carry the accumulators' updates back.
"""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from roundel_launcher.api.messages import Call

# What a rank has added to each accumulator, by the accumulator's id.
Updates = dict[int, Any]
_updates_of_this_rank: Updates = {}


@dataclass(frozen=True)
class RankBroadcast:
    value: Any


class RankAccumulator:
    """As in a task, it starts at zero and can only be added to."""

    def __init__(self, aid: int, zero: Any, accum_param: Any) -> None:
        self.aid, self.accum_param = aid, accum_param
        _updates_of_this_rank.setdefault(aid, zero)

    def add(self, term: Any) -> None:
        total = self.accum_param.addInPlace(_updates_of_this_rank[self.aid], term)
        _updates_of_this_rank[self.aid] = total

    def __iadd__(self, term: Any) -> "RankAccumulator":
        self.add(term)
        return self

    @property
    def value(self) -> Any:
        raise RuntimeError("only the driver can read an accumulator's value")


def call_and_report_updates(call: Call) -> tuple[Any, Updates]:
    return call.function(*call.args, **call.kwargs), _updates_of_this_rank


class PickledCall:
    """The driver's side: the bytes for the ranks, and the accumulators that they refer to."""

    def __init__(self, call: Call) -> None:
        # The ranks import this module too, and their Python may have no PySpark.
        from pyspark import Accumulator, Broadcast, cloudpickle

        accumulators: dict[int, Any] = {}

        class Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
            def reducer_override(self, value: Any) -> Any:
                if isinstance(value, Broadcast):
                    return RankBroadcast, (value.value,)
                if isinstance(value, Accumulator):
                    accumulators[value.aid] = value
                    param = value.accum_param
                    return RankAccumulator, (value.aid, param.zero(value.value), param)
                return super().reducer_override(value)

        Pickler(file := io.BytesIO()).dump(Call(call_and_report_updates, (call,), {}))
        self.data = file.getvalue()
        self._accumulators = accumulators

    def finish(self, reports: Iterable[tuple[Any, Updates]]) -> list[Any]:
        """Adds the ranks' updates to the driver's accumulators, and returns their results."""
        results = []
        for result, updates in reports:
            results.append(result)
            for aid, update in updates.items():
                self._accumulators[aid].add(update)
        return results
