"""What the elastic loop asks of the distributed optimizers."""

from roundel.torch._optimizer.join import optimizers
from roundel.torch._reducer.nan_trace import local_values
from roundel.torch._reducer.reducers import all_reducers


def abandon_steps() -> None:
    """Forget every gradient and count of passes, which a rank that is new to the job lacks."""
    for reducer in all_reducers():
        for client in reducer.live_clients():
            reducer.native.discard(client.number)
            client.reset_step()
            for parameter in client.parameters.values():
                gradient = parameter.grad
                # A view is of a buffer through which the program reads its gradients.
                is_view = gradient is not None and gradient._is_view()
                parameter.grad = gradient.zero_() if gradient is not None and is_view else None


def find_non_finite_step() -> tuple[str, bool] | None:
    """The cause of a step on non-finite gradients, and whether it has left NaNs in the weights."""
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
    """For each new generation of an elastic job, whose newcomers have no past."""
    for optimizer in list(optimizers.values()):
        optimizer._renumber_parameters()
