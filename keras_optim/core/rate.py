"""The forms that a learning rate takes: a number, a schedule or a function."""

import inspect
from typing import Any

import keras
from keras.optimizers.schedules import LearningRateSchedule

from keras_optim import checks
from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor, Variable


def check(learning_rate: Any) -> Any:
    """Return a float, a schedule or a function."""
    if isinstance(learning_rate, str):
        raise ValueError(
            "The first argument, `learning_rate`, takes a number, a schedule or a function, but "
            f"got the text {learning_rate!r}. Pass a name as `name=...`."
        )
    if isinstance(learning_rate, keras.Variable) or hasattr(learning_rate, "assign"):
        raise ValueError(
            "`learning_rate` can't be a variable, whose later changes would be missed. Pass a "
            "number, and change it with `optimizer.learning_rate = ...`."
        )
    return learning_rate if callable(learning_rate) else checks.real("learning_rate", learning_rate)


def takes_step(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values()
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return any(p.default is p.empty and p.kind in positional for p in parameters)


class Rate:
    """Reads the learning rate from its variable or its function."""

    def __init__(self, source: Any, number: float | None = None) -> None:
        self.source = source
        self.variable: Variable | None = source if isinstance(source, keras.Variable) else None
        self._number = number
        self._takes_step = self.variable is None and takes_step(source)

    def at(self, finished: Tensor) -> Tensor:
        """The rate of the update that follows `finished` others."""
        if self.variable is not None:
            return backend.read(self.variable)
        with backend.scalar_scope():
            if isinstance(self.source, LearningRateSchedule):
                rate = self.source(keras.ops.convert_to_tensor(finished))
            elif self._takes_step:
                # TensorFlow won't mix an integer tensor with Python floats.
                rate = self.source(keras.ops.cast(finished, "float32"))
            else:
                rate = self.source()
            return rate if isinstance(rate, float) else keras.ops.convert_to_tensor(rate)

    def number(self) -> float:
        """The variable's value; as it was typed, if the variable still holds that."""
        stored = self.source.numpy()
        if self._number is not None and stored == stored.dtype.type(self._number):
            return self._number
        return float(stored)
