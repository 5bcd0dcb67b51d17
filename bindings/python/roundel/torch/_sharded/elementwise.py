"""Checks by a short trial that an optimizer updates each element independently."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel.torch import _step_counter

_SHAPE, _SPLIT_AT, _STEPS = (4, 6), 7, 3


def check_elementwise(
    plain: type[Optimizer],
    defaults: dict[str, Any],
    group: dict[str, Any],
    device: torch.device | None,
) -> None:
    """Raise unless a matrix takes the same steps as a whole and as two flat shards."""
    generator = torch.Generator().manual_seed(0)
    samples = torch.randn(
        1 + _STEPS, *_SHAPE, generator=generator, dtype=torch.float64, device="cpu"
    )
    samples = samples.to(device)
    shards = samples.flatten(1).tensor_split([_SPLIT_AT], dim=1)
    try:
        whole, *parts = (_train(plain, defaults, group, each) for each in (samples, *shards))
    except Exception as error:
        raise _not_elementwise_error(plain, f"a trial on shards raised {error!r}") from error
    if not torch.allclose(whole.flatten(), torch.cat(parts), rtol=1e-6, atol=1e-9):
        raise _not_elementwise_error(
            plain, "in a trial, a matrix took other steps than its shards did"
        )


def _train(
    plain: type[Optimizer], defaults: dict[str, Any], group: dict[str, Any], samples: Tensor
) -> Tensor:
    """Return how far the first sample moves when the other samples are its gradients."""
    start, *gradients = samples
    weights = torch.nn.Parameter(start.clone())
    # A scheduler's warm-up may have set the rate to zero, which would hide any difference.
    options = group | {"params": [weights], "lr": 0.01}
    options.pop("param_names", None)
    accepted = inspect.signature(plain).parameters
    with warnings.catch_warnings(), _step_counter.paused():
        warnings.simplefilter("ignore")
        optimizer = plain([options], **{key: defaults[key] for key in defaults if key in accepted})
        for gradient in gradients:
            weights.grad = gradient.clone()
            optimizer.step()
    for key, value in optimizer.state[weights].items():
        is_tensor = isinstance(value, Tensor)
        if value.shape not in ((), start.shape) if is_tensor else isinstance(value, list | dict):
            raise TypeError(f"its state {key!r} is neither a number nor shaped like the parameter")
    return torch.sub(weights.detach(), start)


def _not_elementwise_error(plain: type[Optimizer], why: str) -> ValueError:
    return ValueError(
        f"{plain.__name__} cannot be sharded, since it does not seem to update each element on its "
        f"own: {why}. Use DistributedOptimizer, or pass check_elementwise=False if it does"
    )
