"""Divides the rest of an epoch among the job's current ranks."""

import itertools
import math
import random
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import Sampler

from roundel import _core

__all__ = ["ElasticSampler"]


class ElasticSampler(Sampler[int]):
    """A distributed sampler that continues an epoch when the job's size changes.

    Put it in a `TorchState`, and call `record_batch` after each step. All ranks follow the same
    order of samples, so the epoch's progress is one number. The last batch is padded with repeated
    samples, so that all ranks get the same number.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0
        self._divide()
        self._is_resuming = False
        # For the latest iteration: the last recorded batch size over all ranks, and whether it
        # ended.
        self._last_batch = 0
        self._has_pass_ended = False

    def set_epoch(self, epoch: int) -> None:
        """Begin an epoch. If it is the interrupted epoch being resumed, its progress is kept."""
        if epoch != self.epoch or not self._is_resuming:
            self.processed_num = 0
        self.epoch = epoch
        self._divide()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Count one batch as done.

        `batch_size` is the size on one rank, and all ranks must pass the same. `batch_idx` is
        ignored.
        """
        if batch_size < 0:
            raise ValueError(f"batch_size is {batch_size}, but cannot be negative")
        self._last_batch = batch_size * self.num_replicas
        self.processed_num += self._last_batch

    def state_dict(self) -> dict[str, int]:
        """Return the epoch and the number of samples done in it."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a `state_dict()`, which may come from a job of another size."""
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Divide the rest of the epoch among the current ranks."""
        self._divide()
        self._is_resuming = True

    def _divide(self) -> None:
        self.rank, self.num_replicas = _core.rank(), _core.size()
        remaining = max(0, len(self.dataset) - self.processed_num)
        self.num_samples = math.ceil(remaining / self.num_replicas)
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
        """With `drop_last`, a loader never delivers a remainder that is shorter than a batch."""
        remaining = len(self.dataset) - self.processed_num
        if self._last_batch == 0:
            return remaining <= 0 or self._has_pass_ended
        return remaining <= self._last_batch - self.num_replicas

    def __len__(self) -> int:
        """This rank's share of the samples that were left when the iteration began."""
        return self.num_samples
