"""Shares out what is left of an epoch among the ranks that there are now."""

import itertools
import random
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import Sampler

from roundel import _core

__all__ = ["ElasticSampler"]


class ElasticSampler(Sampler[int]):
    """Give it to a `TorchState`, and call `record_batch` after each step.

    All ranks walk one order of the epoch together, so its whole progress is one number. The last
    batch is padded with the first of the remaining samples, so that all ranks get as many.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0
        self._divide()
        self._is_resuming = False
        # Of the latest pass: the last batch that it recorded, over all ranks, and whether it ended.
        self._last_batch = 0
        self._has_pass_ended = False

    def set_epoch(self, epoch: int) -> None:
        """Begin an epoch. One that was interrupted and is now resumed keeps its progress."""
        if epoch != self.epoch or not self._is_resuming:
            self.processed_num = 0
        self.epoch = epoch
        self._divide()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Count the next batch as done. `batch_size` is one rank's, and all call this alike."""
        if batch_size < 0:
            raise ValueError(f"batch_size is {batch_size}, but cannot be negative")
        self._last_batch = batch_size * self.num_replicas
        self.processed_num += self._last_batch

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Share out the rest of the epoch anew."""
        self._divide()
        self._is_resuming = True

    def _divide(self) -> None:
        self.rank, self.num_replicas = _core.rank(), _core.size()
        remaining = max(0, len(self.dataset) - self.processed_num)
        self.num_samples = -(-remaining // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[int]:
        # A generator, since a DataLoader may make an iterator that it never uses.
        if self._is_epoch_over() and not self._is_resuming:
            self.processed_num = 0  # Without `set_epoch`, all later passes would be empty.
        self._divide()
        self._is_resuming = self._has_pass_ended = False
        self._last_batch = 0
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        padded = itertools.cycle(order[self.processed_num :])
        yield from itertools.islice(padded, self.rank, self.total_size, self.num_replicas)
        self._has_pass_ended = True

    def _is_epoch_over(self) -> bool:
        """With `drop_last`, a loader never delivers a rest that is shorter than a batch."""
        remaining = len(self.dataset) - self.processed_num
        if self._last_batch == 0:
            return remaining <= 0 or self._has_pass_ended
        return remaining <= self._last_batch - self.num_replicas

    def __len__(self) -> int:
        """This rank's share of what was left when the pass began."""
        return self.num_samples
