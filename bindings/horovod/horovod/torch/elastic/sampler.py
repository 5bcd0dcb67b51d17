"""The sampler that follows the job's size."""

from roundel.torch.elastic.sampler import *  # noqa: F403
