"""Batch normalization over the batches of all ranks."""

from roundel.torch import SyncBatchNorm as SyncBatchNorm
