"""The reducer client that gives each rank only its shard of the reduced gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

from roundel.torch._reducer.client import ReducerClient
from roundel.torch._sharded.gradient import Sharding
from roundel.torch._sharded.partition import Order, Partition, order_of


class ShardedReducerClient(ReducerClient):
    is_sharded = True

    def __post_init__(self) -> None:
        # Keyed by id, since PyTorch cannot swap a tensor that has a weak reference.
        self._orders: dict[int, Order] = {}
        super().__post_init__()

    def add_parameter(self, index: int, parameter: Tensor, name: str) -> None:
        super().add_parameter(index, parameter, name)
        if not isinstance(parameter, torch.nn.UninitializedParameter):
            self.order_of(parameter)

    def order_of(self, parameter: Tensor) -> Order:
        """Return its first order, which the state keeps even if the model is converted."""
        if id(parameter) not in self._orders:
            self._orders[id(parameter)] = order_of(parameter)
        return self._orders[id(parameter)]

    def set_steps(self, steps: int) -> None:
        """Set the step that the state is from. Ranks that disagree on it get an error."""
        self.reducer.refresh()
        self.steps = steps
        self.reducer.native.set_step_count(self.number, steps)

    def on_init(self) -> None:
        steps = self.steps
        super().on_init()
        self.set_steps(steps)

    def sharding(self, parameter: Tensor) -> Sharding:
        partition = Partition.within(self.process_set)
        return Sharding(self.process_set, partition, parameter.shape, self.order_of(parameter))

    def start_sparse(
        self, name: str, parameter: Tensor, local: Tensor | None, sparse_dim: int, is_copy: bool
    ) -> Callable[[], Tensor]:
        raise sparse_gradient_error(f"{self.name}.{name}")


def sparse_gradient_error(name: str) -> ValueError:
    return ValueError(
        f"the gradient {name!r} is sparse, and cannot be sharded; pass sparse_as_dense=True, "
        "or give that parameter to a DistributedOptimizer"
    )
