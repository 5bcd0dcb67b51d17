"""The order of a group's ranks."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

T = TypeVar("T")


class GroupRanks:
    """A group's ranks in PyTorch's order. Roundel's is always ascending."""

    def __init__(self, ranks: Sequence[int], group_rank: int) -> None:
        self.ranks = list(ranks)
        self.group_rank = group_rank
        self.size = len(ranks)
        self._ascending_order = sorted(range(self.size), key=self.ranks.__getitem__)
        self.is_ascending = self.ranks == sorted(ranks)

    def subset(self, group_ranks: Sequence[int]) -> "GroupRanks":
        """Return the group of these members, which must include this rank."""
        ranks = [self.ranks[group_rank] for group_rank in group_ranks]
        return GroupRanks(ranks, list(group_ranks).index(self.group_rank))

    def ascending(self, each: Sequence[T]) -> list[T]:
        """Reorder one value per member from PyTorch's order to Roundel's."""
        if len(each) != self.size:
            raise ValueError(f"there are {len(each)} parts for a group of {self.size} ranks")
        return [each[index] for index in self._ascending_order]

    def split(self, tensor: Tensor, rows: Sequence[int] = ()) -> Sequence[Tensor]:
        """Split a concatenated or stacked tensor into one part per member."""
        if rows:
            return tensor.split_with_sizes(list(rows))
        if tensor.dim() == 0 or tensor.shape[0] % self.size != 0:
            raise ValueError(
                f"a tensor of shape {list(tensor.shape)} does not divide among {self.size} ranks"
            )
        return tensor.tensor_split(self.size)
