"""The moving average of the weights, for `use_ema`."""

from typing import TYPE_CHECKING

from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor
from keras_optim.core import ops
from keras_optim.core.recipe import narrow, widen, working_dtype
from keras_optim.core.state import Parameter, State

if TYPE_CHECKING:
    from keras_optim.core.optimizer import Optimizer


def update(optimizer: "Optimizer", state: State, momentum: ops.Decay, finished: Tensor) -> None:
    """Fold the new weights into their averages; `finished` counts the updates before this one."""
    # As in Keras, the first update replaces the average.
    is_later = ops.minimum(backend.cast(finished, state.dtype), 1.0)
    decay = ops.Decay.of(is_later * momentum.value, is_later * momentum.complement + (1 - is_later))
    decays = {
        dtype: backend.cast_scalars({"decay": decay}, dtype)["decay"]
        for dtype in sorted({"float32", state.dtype})
    }
    for parameter in state.parameters:
        weight = backend.read_all(parameter.value)
        if not parameter.is_overwritten:
            old = widen(backend.read_all(parameter.average))
            new = ops.average(old, widen(weight), decays[working_dtype(parameter.dtype)])
            weight = narrow(new, parameter.dtype)
        backend.write_all(parameter.average, weight)
    if optimizer.ema_overwrite_frequency:
        backend.when(
            (finished + 1) % optimizer.ema_overwrite_frequency == 0,
            lambda: overwrite_weights(state.parameters),
            [v for p in state.parameters for v in (*p.value.values(), *p.average.values())],
        )


def overwrite_weights(parameters: list[Parameter]) -> None:
    for parameter in parameters:
        _copy(parameter.average, parameter.value)


def start_from_weights(parameters: list[Parameter]) -> None:
    """So that a swap before the first update does not zero the model."""
    for parameter in parameters:
        _copy(parameter.value, parameter.average)


def _copy(source: dict[str, Tensor], target: dict[str, Tensor]) -> None:
    # JAX donates each buffer to the next step, so no two variables may share one.
    for name, value in backend.read_all(source).items():
        backend.write(target[name], backend.copy(value))
