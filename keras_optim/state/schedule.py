"""The forms that a learning rate or an option takes: a number, a schedule or a function."""

import functools
import inspect
import json
import numbers
import warnings
from types import FunctionType
from typing import Any

import keras
from keras.optimizers.schedules import LearningRateSchedule

from keras_optim import checks
from keras_optim.backends.active import backend
from keras_optim.backends.base import Tensor, Variable


def check_rate(learning_rate: Any) -> Any:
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


class Scheduled:
    """A value that is read from a variable, a Keras schedule or a plain function."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.variable: Variable | None = source if isinstance(source, keras.Variable) else None
        self._takes_step = self.variable is None and takes_step(source)
        # Record the numbers that the function depends on, before the script can change them. Skip
        # a function of no arguments, whose whole purpose is to read a changing value.
        self._numbers = _outer_numbers(source) if self._takes_step else []

    def at(self, finished: Tensor) -> Tensor:
        """The value for the next update, after `finished` updates."""
        with backend.scalar_scope():
            if isinstance(self.source, LearningRateSchedule):
                rate = self.source(keras.ops.convert_to_tensor(finished))
            elif self._takes_step:
                # TensorFlow won't mix an integer tensor with Python floats.
                rate = self.source(keras.ops.cast(finished, "float32"))
            else:
                rate = self.source()
            return rate if isinstance(rate, float) else keras.ops.convert_to_tensor(rate)

    def describe(self) -> str | None:
        """A description for comparing schedules across processes, or None for a constant."""
        if self.variable is not None:
            return None
        return " and ".join([_text(self.source), *self._numbers])


def serialized(value: Any) -> Any:
    """The value as a config stores it. Only schedules and functions need converting."""
    return keras.saving.serialize_keras_object(value) if callable(value) else value


def deserialized(value: Any, custom_objects: Any = None) -> Any:
    is_object = isinstance(value, dict) and {"class_name", "config"} <= value.keys()
    return keras.saving.deserialize_keras_object(value, custom_objects) if is_object else value


def unsavable_functions(value: Any) -> list[Any]:
    """The plain functions within a schedule that Keras will not find again on loading."""
    if isinstance(value, LearningRateSchedule):
        parts = [*vars(value).values(), *getattr(value, "settings", {}).values()]
        own = (each for each in parts if isinstance(each, LearningRateSchedule | FunctionType))
        return [function for each in own for function in unsavable_functions(each)]
    if not callable(value) or isinstance(value, keras.Variable):
        return []
    is_registered = any(each is value for each in keras.saving.get_custom_objects().values())
    return [] if is_registered or hasattr(value, "get_config") else [value]


def _outer_numbers(function: Any) -> list[str]:
    """The numbers that a function reads from its closure, its defaults and its module."""
    if isinstance(function, functools.partial):
        given = dict(enumerate(function.args)) | function.keywords
        return _named_numbers(given) + _outer_numbers(function.func)
    if isinstance(function, LearningRateSchedule):
        return []
    if not inspect.isfunction(function):
        return _named_numbers(getattr(getattr(function, "__self__", function), "__dict__", {}))
    parameters, outer = inspect.signature(function).parameters, inspect.getclosurevars(function)
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    return _named_numbers({**outer.globals, **outer.nonlocals, **defaults})


def _named_numbers(values: dict[Any, Any]) -> list[str]:
    return sorted(f"{k}={_text(v)}" for k, v in values.items() if isinstance(v, numbers.Real))


def _text(value: Any) -> str:
    if isinstance(value, LearningRateSchedule):
        try:
            with warnings.catch_warnings(action="ignore"):
                config = value.get_config()
        except NotImplementedError:
            config = {k: v for k, v in vars(value).items() if isinstance(v, numbers.Real)}
        value = {"class_name": type(value).__name__, "config": config}
    if isinstance(value, dict) and isinstance(value.get("config"), dict):
        config = {} if value["class_name"] == "__lambda__" else value["config"]
        listed = ", ".join(f"{k}={_text(v)}" for k, v in sorted(config.items()) if k != "name")
        return f"{value['class_name']}({listed})"
    if code := getattr(value, "__code__", None):
        constants = [str(each) for each in code.co_consts if isinstance(each, numbers.Real)]
        return f"a function with the numbers [{', '.join(constants)}]"
    if isinstance(value, numbers.Real):
        return f"{float(value):.7g}"
    if keras.ops.is_tensor(value):
        return str(keras.ops.convert_to_numpy(value))
    return json.dumps(value, default=lambda other: type(other).__name__)
