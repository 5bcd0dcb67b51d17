"""Roundel as a backend of torch.distributed: `init_process_group("roundel")`.

PyTorch finds it through an entry point. With a release that does not look there, import this.
"""

import torch.distributed as dist

from roundel.torch.distributed._rendezvous import create_group

__all__ = ["register"]


def register() -> None:
    """Make the backend known to PyTorch. Importing this module does it too."""
    if not hasattr(dist.Backend, "ROUNDEL"):
        dist.Backend.register_backend(
            "roundel", create_group, extended_api=True, devices=["cpu", "cuda"]
        )


register()
