"""Ways to make gradients smaller on their way between ranks."""

from roundel.torch.compression import *  # noqa: F403
