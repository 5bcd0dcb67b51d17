"""`TorchState` and its handlers."""

from roundel.torch.elastic.state import *  # noqa: F403
