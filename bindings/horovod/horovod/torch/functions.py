"""Gives every rank the root's weights, optimizer state and objects."""

import torch
from torch import nn
from torch.optim import Optimizer

import roundel.torch
from roundel.torch import allgather_object as allgather_object
from roundel.torch import broadcast_object as broadcast_object
from roundel.torch import broadcast_parameters as broadcast_parameters
from roundel.torch._reducer.registry import parameters_of
from roundel.torch._reducer.zero_gradients import install_zero_gradients


def broadcast_optimizer_state(
    optimizer: Optimizer, root_rank: int, model: nn.Module | None = None
) -> None:
    """Give every rank the root's optimizer state and options.

    If the root has no state, all ranks first take a step with zero gradients, as under Horovod.
    That step affects the trained weights, through weight decay and Adam's step count.
    """
    is_fresh = isinstance(optimizer, Optimizer) and not optimizer.state
    roundel.torch.broadcast_optimizer_state(optimizer, root_rank, model)
    if not is_fresh and optimizer.state:
        return
    for parameter in parameters_of(optimizer.param_groups):
        parameter.grad = None
    install_zero_gradients(optimizer, model)
    if not optimizer.state and not isinstance(optimizer, torch.optim.LBFGS):
        # Call the plain class's `step`, which neither communicates nor notifies a scheduler.
        getattr(optimizer, "_plain_class", type(optimizer)).step(optimizer)
        # The weights may not have been broadcast yet, and weight decay puts them into the state.
        roundel.torch.broadcast_optimizer_state(optimizer, root_rank, model)
