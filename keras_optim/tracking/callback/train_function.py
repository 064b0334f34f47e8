"""A separate `train_function` for logged fits, so that fits without a logger compute no norms.

Its step also returns the counters and the loss totals, packed into one array. Fetching them
separately would take a third of a small model's step time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor, Variable
from keras_optim.interop import keras_internals
from keras_optim.tracking.callback import backends
from keras_optim.tracking.callback.backends import Packed, Values

_KEY = "keras_optim"


class WatchedFunction:
    """A `train_function` that also measures. After a call, `packed` holds the step's scalars."""

    @classmethod
    def of(cls, model: keras.Model) -> "WatchedFunction | None":
        """The model's measuring function, or None if its own `train_function` must be used."""
        original = model.train_function
        if (known := getattr(original, "keras_optim_watched", None)) is not None:
            return known
        # PyTorch needs no second trace. With several processes, retracing in one could hang others.
        is_keras = str(getattr(original, "__module__", "")).startswith("keras.")
        if backends.BACKEND == "torch" or not is_keras or backends.has_other_processes(model):
            return None
        original.keras_optim_watched = cls(model)
        return original.keras_optim_watched

    def __init__(self, model: keras.Model) -> None:
        self._model, self._train_step = model, model.train_step
        self._layout: dict[int, tuple[int, bool]] = {}
        self.packed: Packed | None = None
        before = dict(vars(model))
        try:
            vars(model)["train_step"] = self._step
            model.make_train_function(force=True)
            self._function: Callable[..., Any] = model.train_function
        finally:
            del vars(model)["train_step"]
            vars(model).update(
                {k: before[k] for k in ("train_step", "train_function") if k in before}
            )

    def __call__(self, *arguments: Any) -> Any:
        result = self._function(*arguments)
        logs = result[0] if backends.BACKEND == "jax" else result
        array = logs.pop(_KEY, None) if isinstance(logs, dict) else None
        self.packed = None if array is None else Packed(array, self._layout)
        return result

    def _step(self, *arguments: Any) -> Any:
        model = self._model
        result = self._train_step(*arguments)
        logs, values = result, Values()
        if backends.BACKEND == "jax":
            logs, values = result[0], backends.layout_of(model).holding(result[1])
        scalars = [x for x in _scalars_of(model) if x.dtype in ("int32", "int64", "float32")]
        if not (isinstance(logs, dict) and scalars) or backends.sums_over_replicas(model):
            return result
        self._layout = {id(x): (index, x.dtype == "float32") for index, x in enumerate(scalars)}
        logs = logs | {_KEY: _as_words([values.of(each) for each in scalars])}
        return (logs, result[1]) if backends.BACKEND == "jax" else logs


def _scalars_of(model: keras.Model) -> list[Variable]:
    """The scalar variables that the logger reads. On JAX, only those in the step's state."""
    if backends.BACKEND == "jax":
        optimizers = keras_internals.unwrap(model.optimizer)
    else:
        optimizers = keras_internals.optimizers_of(model)
    held = (variable for each in optimizers for variable in each.variables)
    wanted = ("iteration", "learning_rate", "applied_learning_rate", "measured_updates")
    variables = [*model.metrics_variables, *(each for each in held if each.name in wanted)]
    return [each for each in variables if tuple(each.shape) == ()]


def _as_words(scalars: Sequence[Tensor]) -> Tensor:
    arrays = backend.arrays
    tensors = map(keras.ops.convert_to_tensor, scalars)
    words = [(arrays.bitcast if x.dtype == "float32" else arrays.cast)(x, "int32") for x in tensors]
    return arrays.apply("stack", words)
