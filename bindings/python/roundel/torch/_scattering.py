"""The policy that gives each rank only its shard of the reduced gradients."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from roundel._codes import REDUCESCATTER, Sum
from roundel._core import submit
from roundel._process_sets import id_of
from roundel.torch._partition import Order, Place, flatten, order_of
from roundel.torch._policy import Landing, Pending, Policy, _verdict_of
from roundel.torch._sharded_gradient import ShardedGradient, Sharding
from roundel.torch.compression import _native_code


@dataclass(eq=False, slots=True)
class Scattering(Policy):
    is_sharded = True

    _orders: Any = field(default_factory=WeakIdKeyDictionary)
    _orders_by_name: dict[str, Order] = field(default_factory=dict)

    def admit(self, parameter: Tensor, name: str) -> None:
        self._orders[parameter] = self._orders_by_name[name] = order_of(parameter)

    def order_of(self, parameter: Tensor) -> Order:
        """As when it was admitted, since the state lies so even if the model is converted."""
        return self._orders.get(parameter) or order_of(parameter)

    def start(self, gradient: Tensor, name: str, parameter: Tensor | None = None) -> Pending:
        """Start to reduce this rank's shard, in its place in the gradient."""
        if isinstance(gradient, ShardedGradient):
            gradient = gradient.add_to(None)
        admitted = name if name in self._orders_by_name else name.rpartition("#")[0]  # Its leg.
        check_dense(gradient, admitted)
        process_set, order = self.process_set, self._orders_by_name[admitted]
        place = Place.within(process_set)
        divisor = 1 if self.op == Sum else place.size
        flat = flatten(gradient.detach(), order)
        shard = place.shard_of(flat)
        handle = submit(
            REDUCESCATTER, flat, shard, None, False, name, id_of(process_set), self.op, 1.0, 1.0,
            _native_code(self.compression, flat) or 0, 0, None, self.on_non_finite,
        )  # fmt: skip

        def finish() -> Landing:
            sharding = Sharding(process_set, place, gradient.shape, order, divisor)
            return ShardedGradient(shard, sharding), _verdict_of(handle)

        return finish


def check_dense(gradient: Tensor, name: str) -> None:
    if gradient.is_sparse:
        raise ValueError(
            f"the gradient {name!r} is sparse, and cannot be sharded; pass sparse_as_dense=True, "
            "or give that parameter to a DistributedOptimizer"
        )
