"""The elastic loop's callbacks for distributed optimizers."""

from roundel.torch._optimizer.join import optimizers
from roundel.torch._reducer.nan_trace import local_values
from roundel.torch._reducer.reducers import all_reducers


def abandon_steps() -> None:
    """Discard all gradients and pass counts, since a new worker has none."""
    for reducer in all_reducers():
        for client in reducer.live_clients():
            reducer.native.discard(client.number)
            client.reset_step()
            for parameter in client.parameters.values():
                gradient = parameter.grad
                # Zero a view in place, since the program reads its gradients through the base
                # buffer.
                is_view = gradient is not None and gradient._is_view()
                parameter.grad = gradient.zero_() if gradient is not None and is_view else None


def find_non_finite_step() -> tuple[str, bool] | None:
    """Return why a step had non-finite gradients, and whether it left NaNs in the weights."""
    for client in (client for reducer in all_reducers() for client in reducer.live_clients()):
        client.nan_trace.report(waits=True)
        if (cause := client.nan_trace.cause) is not None:
            trained = (each for each in client.parameters.values() if each.requires_grad)
            has_nan = any(local_values(each).isnan().any() for each in trained)
            if not has_nan:
                client.nan_trace.cause = None
            return cause, has_nan
    return None


def renumber_parameters() -> None:
    """Number the parameters as a new worker does, at the start of each generation."""
    for optimizer in list(optimizers.values()):
        optimizer._renumber_parameters()
