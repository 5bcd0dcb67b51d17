"""Roundel as a backend of torch.distributed: `init_process_group("roundel")`.

PyTorch finds it through an entry point. If your release does not, import this module.
"""

import torch.distributed as dist

from roundel.torch.distributed._groups import create_group

__all__ = ["register"]


def register() -> None:
    """Register the backend "roundel" with torch.distributed. Importing this module does so too."""
    if not hasattr(dist.Backend, "ROUNDEL"):
        dist.Backend.register_backend(
            "roundel", create_group, extended_api=True, devices=["cpu", "cuda"]
        )


register()
